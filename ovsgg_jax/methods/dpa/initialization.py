"""Builds DPA-SGG's initial model, and loads the optional inputs of a run.

Each loader rejects an input that was made from annotations of the run's novel classes.
`model.towers` names the image and text encoders. A text scene is a generated description of an image, with
its triplets. Stage 2 trains on those.
DPA-SGG's local branch scores crops of the boxes, and its global branch the full image.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from ovsgg_jax.datasets.scenes import Scenes, TextTriplet, read_scenes
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import ClassSplit, normalize_name
from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.methods.dpa.loss import HINGE_SCALE
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import BRANCHES, DualPromptConfig, FusionConfig
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.vocabulary import exclude_names
from ovsgg_jax.weights.dual_encoder import DualEncoder
from ovsgg_jax.weights.dual_encoder_loading import resolve_encoder_name
from ovsgg_jax.weights.hub import resolve_model

_DEFAULT_TEMPERATURE = 0.01  # CLIP's value, for encoders without a logit scale
_DEFAULT_LAYOUT_WEIGHT = 0.8  # for runs without validation data
_PREFIX_STDDEV = 0.02


def build_untrained_model(config: ConfigDict, encoder: DualEncoder, prefix_length: int) -> DpaModel:
    """Builds a model with random prefixes and an empty vocabulary.

    Args:
        config: The run's config, for `seed`, `model` and `loss`.
        encoder: The frozen encoder that `config.model.towers` names.
        prefix_length: The number of tokens in each prefix. 0 gives the zero-shot baseline.
    """
    temperature = config.model.temperature or _get_encoder_temperature(encoder)
    # `loss.literal_global` selects the global loss as the paper prints it. Otherwise that loss trains cosines
    # multiplied by HINGE_SCALE, so the matching temperature is its reciprocal.
    global_temperature = temperature if config.loss.literal_global or not prefix_length else 1 / HINGE_SCALE
    token_dim = encoder.config.text.transformer.embed_dim
    rng = np.random.default_rng(config.seed)
    prefixes = rng.normal(0, _PREFIX_STDDEV, (len(BRANCHES), prefix_length, token_dim))
    return DpaModel(
        config=DualPromptConfig(prefix_length, token_dim),
        params={"prefixes": prefixes.astype(np.float32)},
        objects=(),
        predicates=(),
        encoder_source=resolve_encoder_name(config.model.towers),
        encoder_checksum=encoder.full_checksum,
        fusion=FusionConfig(
            config.model.local_weight, temperature, global_temperature, _DEFAULT_LAYOUT_WEIGHT
        ),
    )


def load_initial_model(source: str, untrained_model: DpaModel, class_split: ClassSplit) -> DpaModel:
    """Loads the model whose prefixes initialize a run.

    Args:
        source: A workdir or model directory.
        untrained_model: The run's own model, whose prefix length and encoder `source` must have.
        class_split: The run's novel classes.

    Raises:
        InputError: `source` is incompatible, or was trained on a novel class.
    """
    model = resolve_model(source).require_class(DpaModel, source, "use a DPA-SGG model")
    if (
        model.config.prefix_length != untrained_model.config.prefix_length
        or model.encoder_checksum != untrained_model.encoder_checksum
    ):
        raise InputError(
            f"{source} has prefixes of length {model.config.prefix_length} for {model.encoder_source}; "
            "set model.prefix_length and model.towers to match"
        )
    _reject_novel_classes(source, _find_novel_classes(model.objects, model.predicates, class_split))
    return model


def load_layout_branch(source: str, class_split: ClassSplit) -> LayoutModel:
    """Loads the layout scorer, which reads only class names and boxes, to fuse as another branch.

    Args:
        source: A workdir, a model directory or "layout".
        class_split: The run's novel classes.

    Raises:
        InputError: `source` is not a layout scorer, or was trained on any inflection of a novel class.
    """
    model = resolve_model(source).require_class(LayoutModel, source, "use a layout scorer")
    _reject_novel_classes(source, _find_novel_classes(model.objects, model.predicates, class_split))
    _reject_novel_classes(
        source, [name for name in class_split.novel_predicates if parse_predicate(name)[0] in model.phrases]
    )
    return model


def load_text_scenes(directory: str, dataset: DatasetSplits) -> tuple[Scenes, int]:
    """Loads the text scenes of stage 2.

    Args:
        directory: An output directory of `ovsgg augment`.
        dataset: The run's data, whose base classes are allowed. Novel predicates are allowed too if the
            scenes were generated with `--allow-novel-names`.

    Returns:
        The scenes, with only the triplets of allowed classes, and the number of triplets that were dropped.

    Raises:
        InputError: The scenes could leak a novel class, or contain no allowed triplet.
    """
    if dataset.class_split.novel_objects:
        raise InputError("text scenes may describe the object classes that this run holds out as novel")
    scenes = read_scenes(directory)
    _reject_novel_classes(
        directory, exclude_names(dataset.class_split.novel_predicates, scenes.novel_predicates)
    )
    objects, predicates = dataset.base_vocabulary
    if scenes.novel_names_known:
        _, predicates = dataset.vocabulary
    allowed_objects, allowed_predicates = (
        set(map(normalize_name, objects)),
        set(map(normalize_name, predicates)),
    )

    def is_allowed(triplet: TextTriplet) -> bool:
        return (
            normalize_name(triplet.subject) in allowed_objects
            and normalize_name(triplet.object) in allowed_objects
            and normalize_name(triplet.predicate) in allowed_predicates
        )

    filtered_scenes = [
        dataclasses.replace(scene, triplets=triplets)
        for scene in scenes.scenes
        if (triplets := tuple(filter(is_allowed, scene.triplets)))
    ]
    if not filtered_scenes:
        raise InputError(
            f"no triplet in {directory} uses this run's base classes; run `ovsgg augment` on this run's data"
        )
    total_count = sum(len(scene.triplets) for scene in scenes.scenes)
    allowed_count = sum(len(scene.triplets) for scene in filtered_scenes)
    return dataclasses.replace(scenes, scenes=filtered_scenes), total_count - allowed_count


def _get_encoder_temperature(encoder: DualEncoder) -> float:
    if "logit_scale" not in encoder.params:
        return _DEFAULT_TEMPERATURE
    return float(np.exp(-encoder.params["logit_scale"][0]))


def _find_novel_classes(
    objects: Sequence[str], predicates: Sequence[str], class_split: ClassSplit
) -> tuple[str, ...]:
    base_objects = exclude_names(objects, class_split.novel_objects)
    base_predicates = exclude_names(predicates, class_split.novel_predicates)
    return exclude_names([*objects, *predicates], base_objects + base_predicates)


def _reject_novel_classes(source: str, novel_classes: Sequence[str]) -> None:
    if novel_classes:
        raise InputError(
            f"{source} was made from annotations of {', '.join(novel_classes[:5])}, which this run holds out "
            "as novel; recreate it with the same novel classes"
        )
