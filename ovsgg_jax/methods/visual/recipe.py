"""The training recipe of the visual scorer. It trains the image branch; all else is frozen.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding". An actor is an action's subject.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from ovsgg_jax.detectors.base import DetectorOptions
from ovsgg_jax.detectors.calibration import get_calibration_dim
from ovsgg_jax.detectors.class_expansion import expand_class_names
from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, normalize_name
from ovsgg_jax.graphs.default_vocabulary import VISUAL_OBJECTS, VISUAL_PREDICATES
from ovsgg_jax.language.predicates import Phrase, parse_predicate
from ovsgg_jax.language.synonyms import OBJECT_SYNONYMS
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER
from ovsgg_jax.methods.layout.box_tables import collect_phrases
from ovsgg_jax.methods.layout.data import find_novel_names, remove_novel_classes
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.methods.layout.recipe import build_random_layout
from ovsgg_jax.methods.visual.batches import VisualSampler
from ovsgg_jax.methods.visual.calibration import fit_actor_weights
from ovsgg_jax.methods.visual.data import (
    PairTable,
    build_pair_table,
    iterate_image_tokens,
    label_predicates_by_canonical_form,
)
from ovsgg_jax.methods.visual.loss import VisualLoss
from ovsgg_jax.methods.visual.model import VisualModel
from ovsgg_jax.methods.visual.network import ImageBranch, VisualConfig, get_visual_shapes, init_branch_params
from ovsgg_jax.methods.visual.paraphrases import build_action_implications
from ovsgg_jax.methods.visual.verifier_fitting import (
    fit_detection_params,
    select_verified_classes,
)
from ovsgg_jax.models.layers import Params
from ovsgg_jax.storage.hashing import compute_checksum
from ovsgg_jax.training.batch_iterator import make_batch_iterator
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.config import validate_common_config
from ovsgg_jax.training.config_checks import check_dropout_rates, check_mix_total
from ovsgg_jax.training.config_resolution import hash_annotations
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.optimizer import build_cosine_optimizer
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.step import make_train_step
from ovsgg_jax.training.vocabulary import collect_vocabulary
from ovsgg_jax.weights.conversion_cache import check_repository_name
from ovsgg_jax.weights.dinov2 import Dinov2Encoder, load_dinov2
from ovsgg_jax.weights.dual_encoder_loading import resolve_encoder_name
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.sentence_encoder import MINILM

_MAX_STATISTICS_ROWS = 10_000


class _Resources(NamedTuple):
    layout: LayoutModel
    image_encoder: Dinov2Encoder
    detector: OwlViTDetector | None  # the detector to calibrate, if any


class VisualRecipe(Recipe[_Resources, VisualModel]):
    """Trains the image branch on the graphs that have images."""

    requires_images = False
    validation_task = "predcls"

    @classmethod
    def validate_config(cls, config: ConfigDict) -> None:
        minimums = {"steps": 2, "batch_size": 32, "model.region_dim": 1, "model.hidden_dim": 1}
        validate_common_config(config, choices={}, minimums=minimums)
        check_mix_total(config)
        check_dropout_rates(config, "noise.features", "noise.dropout")
        for key in ("model.action_weight", "model.action_scale"):
            if not 0 < config[key] <= 1:
                raise InputError(f"{key} is {config[key]}, and must be above 0 and at most 1")

    @classmethod
    def load_resources(
        cls, config: ConfigDict, dataset: DatasetSplits | None, errors: InputErrorCollector
    ) -> _Resources | None:
        if config.data.actions and not Path(config.data.actions).expanduser().exists():
            errors.messages.append(
                f"data.actions: {config.data.actions} does not exist; set another file, or disable it with "
                "--config.data.actions=. `python -m ovsgg_jax.data_prep.layout --images DIR` "
                "writes the default files"
            )
        if dataset is not None and not any(graph.image for graph in dataset.train):
            errors.messages.append('data.train: no graph has an "image"; without images, use --config=layout')
        # Training does not run the sentence encoder, so check its name before it starts.
        with errors.collect_errors("model.sentence_encoder"):
            source = config.model.sentence_encoder
            if source != TRIGRAM_ENCODER and not (source and Path(source).expanduser().is_dir()):
                check_repository_name(source, MINILM)
        if errors.messages:  # Report invalid data without waiting for a download.
            return None
        with errors.collect_errors("model.detector"):
            detector = _load_detector_to_calibrate(config)
        with errors.collect_errors("model.image_encoder"):
            encoder = load_dinov2(config.model.image_encoder)
        if errors.messages:
            return None
        # `start` is the config key of the initial checkpoint.
        with errors.collect_errors("start"):
            model = resolve_model(config.start) if config.start else build_random_layout()
            remedy = "use a layout scorer. To fine-tune a visual scorer, use --config=finetune"
            return _Resources(model.require_class(LayoutModel, config.start, remedy), encoder, detector)
        return None

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return build_cosine_optimizer(self.config.optimizer, self.config.steps)

    def initialize_params(self, initial_weights: InitialWeights[VisualModel]) -> tuple[Params, StaticState]:
        features = self._pair_table.features  # Invalid data then fails before anything is compiled or saved.
        key = jax.random.key(self.config.seed)
        params = jax.device_get(jax.jit(init_branch_params, static_argnums=0)(self._network_config, key))
        sample = features[:: 1 + len(features) // _MAX_STATISTICS_ROWS].astype(np.float32)
        statistics = {"mean": sample.mean(axis=0), "scale": (sample - sample.mean(axis=0)).std()[None]}
        arrays = {
            "token_statistics": statistics,
            "actor_weights": self._fit_actor_weights(),
            "action_implications": build_action_implications(self._actions),
        }
        if detector := self.resources.detector:
            arrays |= fit_detection_params(
                *self._split_detection_graphs(),
                self._network_config.verified_classes,
                detector,
                self.resources.image_encoder,
                self.skipped_inputs,
                np.random.default_rng(self.config.seed),
            )
        return params, StaticState(arrays, {"inputs": self._compute_input_checksum()})

    def get_trainable_shapes(self) -> Params:
        return get_visual_shapes(self._network_config)["branch"]

    def build_task(self, static_state: StaticState) -> TrainingTask:
        config, layout = self.config, self.resources.layout
        if static_state.metadata["inputs"] != self._compute_input_checksum():
            raise InputError(
                "start, model.image_encoder or data.actions has changed since the run started; "
                "use a new --workdir"
            )
        frozen_params = {"layout": layout.params} | jax.device_get(static_state.arrays)
        train_pair_count = int((self._pair_table.image_indices < len(self._graphs[0])).sum())
        if not self.config.data.actions:
            _report_merged_predicates(collect_vocabulary(self._graphs[0])[1])
        name_embeddings = layout.encode_objects(self._object_names, self._text_encoder.embed_texts)
        sampler = VisualSampler(
            self._pair_table, train_pair_count, self._object_names, name_embeddings, self._actions, config
        )
        branch = ImageBranch(self._network_config, config.noise.dropout)
        loss = VisualLoss(branch, config.noise.names, config.noise.features)
        return TrainingTask(
            train_step=make_train_step(loss, self.optimizer, config.seed),
            constants=jax.tree.map(jax.numpy.asarray, frozen_params),
            make_batches=lambda step: make_batch_iterator(sampler.__getitem__, range(step, config.steps)),
            build_model=lambda params: self._build_model(frozen_params | {"branch": jax.device_get(params)}),
            validate=self.validate_model if self.dataset.validation else None,
        )

    @functools.cached_property
    def _text_encoder(self) -> OwlViTDetector:
        return OwlViTDetector(self.resources.layout.text_encoder, np.float32)

    def _split_detection_graphs(self) -> tuple[list[SceneGraph], list[SceneGraph]]:
        """Returns the graphs that calibrate the detector, and the others, which train the verifier."""
        (train_graphs, action_graphs), count = self._graphs, self.config.calibration_images
        return train_graphs[:count], train_graphs[count:] + action_graphs

    def _fit_actor_weights(self) -> np.ndarray:
        """Fits the classifier of actors on `data.actions`. If that is empty, all classes are actors."""
        layout, action_graphs = self.resources.layout, self._graphs[1]
        if not action_graphs:
            name_dim = layout.config.name_width
            return np.zeros(name_dim + 1, np.float32)
        # `triplet` returns the names of a relation's subject, predicate and object.
        subjects = {graph.triplet(relation)[0] for graph in action_graphs for relation in graph.relations}
        actor_names = set(map(normalize_name, subjects)).union(*expand_class_names(sorted(subjects)))
        default_names = VISUAL_OBJECTS if self.config.model.general_vocabulary else ()
        names = sorted(actor_names.union(self._object_names, default_names))
        return fit_actor_weights(
            names, layout.encode_objects(names, self._text_encoder.embed_texts), actor_names
        )

    @functools.cached_property
    def _graphs(self) -> tuple[list[SceneGraph], list[SceneGraph]]:
        """The graphs of `data.train` and of `data.actions` that have images, without novel classes."""
        action_graphs = self.read_extra_graphs("actions")
        novel_phrases = {parse_predicate(name)[0] for name in self.dataset.class_split.novel_predicates}
        novel_names = find_novel_names(
            self.dataset.class_split, self.training_graphs, action_graphs, Counter()
        )
        train_graphs, action_graphs = (
            remove_novel_classes([graph for graph in graphs if graph.image], novel_names, novel_phrases)
            for graphs in (self.training_graphs, action_graphs)
        )
        if not train_graphs or (self.config.data.actions and not action_graphs):
            key = "data.actions" if train_graphs else "data.train"
            raise InputError(f'{key} has no graph with an "image" and a relation of a base class')
        if imageless_count := sum(not graph.image for graph in self.training_graphs):
            print(f'Excluded from data.train: {imageless_count:,} graphs without an "image"', flush=True)
        return train_graphs, action_graphs

    @functools.cached_property
    def _actions(self) -> tuple[Phrase, ...]:
        train_graphs, action_graphs = self._graphs
        return tuple(collect_phrases(action_graphs or train_graphs))

    @functools.cached_property
    def _object_names(self) -> list[str]:
        """The object classes of all training graphs, and their synonyms other than novel classes."""
        names = {
            normalize_name(node.name) for graphs in self._graphs for graph in graphs for node in graph.objects
        }
        synonyms = {synonym for name in names for synonym in OBJECT_SYNONYMS.get(name, ())}
        return sorted(names | (synonyms - find_novel_names(self.dataset.class_split, [], [], Counter())))

    @functools.cached_property
    def _pair_table(self) -> PairTable:
        graphs = [graph for graphs in self._graphs for graph in graphs]
        phrases = list(dict.fromkeys([*self._actions, *collect_phrases(graphs)]))
        tokens = iterate_image_tokens(graphs, self.resources.image_encoder, self.skipped_inputs)
        rng = np.random.default_rng(self.config.seed)
        table = build_pair_table(
            graphs, tokens, self._object_names, label_predicates_by_canonical_form(graphs, phrases), rng
        )
        is_train = table.image_indices[table.labels.sum(axis=1) > 0] < len(self._graphs[0])
        if not is_train.any() or (self.config.data.actions and is_train.all()):
            key = "data.actions" if is_train.any() else "data.train"
            raise InputError(f"{key} has no readable image with a relation between two objects")
        return table

    @functools.cached_property
    def _network_config(self) -> VisualConfig:
        model_config, detector = self.config.model, self.resources.detector
        return VisualConfig(
            layout=self.resources.layout.config,
            image_dim=self.resources.image_encoder.config.transformer.embed_dim,
            num_actions=len(self._actions),
            region_dim=model_config.region_dim,
            hidden_dim=model_config.hidden_dim,
            correction_weight=model_config.correction_weight,
            action_weight=model_config.action_weight,
            action_scale=model_config.action_scale,
            calibration_dim=get_calibration_dim(detector.encoder.config.text.projection_dim)
            if detector
            else 0,
            verified_classes=select_verified_classes(self._split_detection_graphs()[1]) if detector else (),
        )

    def _compute_input_checksum(self) -> str:
        layout, encoder, _ = self.resources
        action_annotations = hash_annotations(self._graphs[1])  # The trainer checks those of data.train.
        return compute_checksum(
            [
                *jax.tree.leaves(layout.params),
                encoder.checksum,
                list(map(str, self._actions)),
                action_annotations,
            ]
        )

    def _build_model(self, params: Params) -> VisualModel:
        model_config, (layout, encoder, _) = self.config.model, self.resources
        objects, predicates = collect_vocabulary(self.training_graphs)
        if model_config.general_vocabulary:
            objects, predicates = VISUAL_OBJECTS, VISUAL_PREDICATES
        sentence_encoder = model_config.sentence_encoder
        return VisualModel(
            self._network_config,
            params,
            objects=objects,
            predicates=predicates,
            layout_vocabulary=layout.vocabulary,
            actions=self._actions,
            image_encoder=resolve_encoder_name(model_config.image_encoder),
            image_encoder_checksum=encoder.checksum,
            sentence_encoder=(
                sentence_encoder
                if sentence_encoder == TRIGRAM_ENCODER
                else resolve_encoder_name(sentence_encoder)
            ),
            detector=resolve_encoder_name(model_config.detector),
        )


def _load_detector_to_calibrate(config: ConfigDict) -> OwlViTDetector | None:
    """Returns `config.model.detector`, or None if `config.calibration_images` is 0."""
    options = DetectorOptions(expand_classes=True, cache_features=True, float16_features=True)
    detector = load_detector(config.model.detector, np.float32, options)
    if not config.calibration_images:
        return None
    if not isinstance(detector, OwlViTDetector):
        raise InputError("only OWL-ViT and OWLv2 can be calibrated; set --config.calibration_images=0")
    return detector


def _report_merged_predicates(predicates: Iterable[str]) -> None:
    """Prints each group of `predicates` that have one canonical form, and therefore equal scores."""
    groups = defaultdict(list)
    for predicate in predicates:
        groups[parse_predicate(predicate)].append(predicate)
    for group in groups.values():
        if len(group) > 1:
            print(f"Synonyms that share one classifier: {', '.join(map(repr, group))}", flush=True)
