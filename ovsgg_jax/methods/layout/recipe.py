"""The training recipe of the layout scorer.

The layout scorer predicts relations from class names and boxes, without pixels. The static state is what
stays constant during a run, such as the frozen parameters. A phrase is a predicate's canonical form: a verb
and a preposition. `data.extra` has partially annotated graphs, and `data.wording` text-only triplets.
"""

import functools
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from ml_collections import ConfigDict

from ovsgg_jax.datasets.triplet_counts import read_triplet_counts
from ovsgg_jax.errors import InputError
from ovsgg_jax.inference.vocabulary import EmbedTexts
from ovsgg_jax.language.predicates import Phrase
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER, embed_trigrams
from ovsgg_jax.methods.layout.batches import PairSampler
from ovsgg_jax.methods.layout.config import DEFAULT_DATA_FILES
from ovsgg_jax.methods.layout.data import LayoutTrainingData, build_training_data
from ovsgg_jax.methods.layout.loss import LayoutConstants, LayoutLoss
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.methods.layout.network import (
    LayoutConfig,
    LayoutScorer,
    encode_phrases,
    get_layout_shapes,
    init_layout_params,
)
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.batch_iterator import make_batch_iterator
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.config import validate_common_config
from ovsgg_jax.training.config_checks import check_dropout_rates, check_mix_total
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.optimizer import build_cosine_optimizer
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.step import make_train_step
from ovsgg_jax.training.vocabulary import collect_vocabulary
from ovsgg_jax.weights.dual_encoder_random import build_random_params
from ovsgg_jax.weights.owlvit import load_owlvit

# Parameters that are computed from the data or from other parameters, and get no gradients: the table of
# trained phrases ("known"), and the PCA projections of the text embeddings.
_DERIVED_PARAMS = ("known", "object_texts", "predicate_texts")


class LayoutRecipe(Recipe[EmbedTexts, LayoutModel]):
    """Trains the layout scorer on names and boxes. Its only resource is the text encoder."""

    requires_images = False
    validation_task = "predcls"

    @classmethod
    def validate_config(cls, config: ConfigDict) -> None:
        # The first three are dimensions, and the last is the maximum ratio of a prior to its frequency.
        minimums = {f"model.{key}": 1 for key in ("name_width", "hidden", "code_width", "largest_boost")}
        validate_common_config(config, choices={}, minimums={"steps": 2, "batch_size": 16} | minimums)
        check_mix_total(config)
        check_dropout_rates(config, "noise.dropout")
        if not config.mix.unrelated * config.batch_size >= 1:
            raise InputError(
                f"mix.unrelated={config.mix.unrelated} must give at least one unrelated pair "
                f"at batch_size={config.batch_size}"
            )

    @classmethod
    def load_resources(
        cls, config: ConfigDict, dataset: DatasetSplits | None, errors: InputErrorCollector
    ) -> EmbedTexts | None:
        errors.messages += _describe_missing_data_files(config.data)
        if errors.messages:  # Report invalid data without waiting for a download.
            return None
        with errors.collect_errors("model.text_encoder"):
            source = config.model.text_encoder
            return embed_trigrams if source == TRIGRAM_ENCODER else load_owlvit(source).embed_texts
        return None

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return build_cosine_optimizer(self.config.optimizer, self.config.steps)

    def initialize_params(self, initial_weights: InitialWeights[LayoutModel]) -> tuple[Params, StaticState]:
        names, words = self.training_data.object_names, self.training_data.phrase_words
        key = jax.random.key(self.config.seed)
        params = jax.jit(init_layout_params, static_argnums=0)(self._network_config, key)
        # The keys of the static state are part of the checkpoint format. "codes" are text embeddings,
        # "names" object names, and "parts" the verbs and prepositions of predicates.
        arrays = {
            "projections": {"object_texts": names.projection, "predicate_texts": words.projection},
            "codes": {"names": names.embeddings, "parts": words.embeddings},
        }
        return _select_trainable_params(params), StaticState(
            arrays, {"names": names.texts, "parts": words.texts}
        )

    def get_trainable_shapes(self) -> Params:
        return _select_trainable_params(get_layout_shapes(self._network_config))

    def build_task(self, static_state: StaticState) -> TrainingTask:
        config, data, arrays = self.config, self.training_data, jax.device_get(static_state.arrays)
        recorded_texts = (*static_state.metadata["names"], *static_state.metadata["parts"])
        if recorded_texts != (*data.object_names.texts, *data.phrase_words.texts):
            raise InputError(
                "data.extra or data.wording has changed since the run started; use a new --workdir"
            )

        scorer = LayoutScorer(self._network_config, config.noise.dropout)
        loss = LayoutLoss(scorer, config.noise.names, config.noise.synonyms)
        constants = LayoutConstants(
            name_embeddings=jnp.asarray(arrays["codes"]["names"]),
            word_embeddings=jnp.asarray(arrays["codes"]["parts"]),
            phrase_word_indices=jnp.asarray(data.phrase_word_indices),
            word_synonym_indices=jnp.asarray(data.phrase_words.synonym_indices),
            log_frequencies=jnp.asarray(np.log(data.phrase_frequencies)),
        )
        sampler = PairSampler(data, config)
        return TrainingTask(
            train_step=make_train_step(loss, self.optimizer, config.seed),
            constants=constants,
            make_batches=lambda step: make_batch_iterator(sampler.__getitem__, range(step, config.steps)),
            build_model=functools.partial(self._build_model, arrays),
            validate=self.validate_model if self.dataset.validation else None,
        )

    @functools.cached_property
    def training_data(self) -> LayoutTrainingData:
        """The tables built from `data.train`, `data.extra` and `data.wording`."""
        path = self.config.data.wording
        extra_graphs = self.read_extra_graphs("extra")
        text_triplets = read_triplet_counts(Path(path).expanduser()) if path else Counter()
        return build_training_data(
            self.training_graphs,
            extra_graphs,
            text_triplets,
            self.dataset.class_split,
            self.resources,
            self.config,
        )

    def _build_model(self, static_arrays: Params, trainable_params: Params) -> LayoutModel:
        """Adds the projections, and each trained phrase's embedding and log prior, to `trainable_params`."""
        data, model_config, params = self.training_data, self.config.model, jax.device_get(trainable_params)
        word_embeddings = static_arrays["codes"]["parts"][data.phrase_word_indices]
        phrase_embeddings = encode_phrases(params["phrases"], word_embeddings.reshape(len(data.phrases), -1))
        log_priors = data.compute_log_priors(
            added_frequency=model_config.added_share, max_prior_ratio=model_config.largest_boost
        )
        phrase_table = np.column_stack([phrase_embeddings, log_priors]).astype(np.float32)
        params = params | static_arrays["projections"] | {"known": phrase_table}

        text_encoder = model_config.text_encoder
        if text_encoder != TRIGRAM_ENCODER and (directory := Path(text_encoder).expanduser()).is_dir():
            text_encoder = str(directory.resolve())
        objects, predicates = collect_vocabulary(self.training_graphs)
        return LayoutModel(
            self._network_config,
            params,
            objects=objects,
            predicates=predicates,
            phrases=data.phrases,
            text_encoder=text_encoder,
        )

    @functools.cached_property
    def _network_config(self) -> LayoutConfig:
        model_config, data = self.config.model, self.training_data
        return LayoutConfig(
            len(data.object_names.projection["mean"]),
            model_config.name_width,
            model_config.hidden,
            model_config.layers,
            model_config.code_width,
            num_trained_phrases=len(data.phrases),
            num_softmax_classes=data.num_softmax_classes,
        )


def build_random_layout() -> LayoutModel:
    """Returns a small untrained layout scorer, which needs no pretrained text encoder."""
    config = LayoutConfig(
        embed_trigrams(["object"]).shape[1], name_width=16, hidden=16, layers=1, predicate_dim=4
    )
    return LayoutModel(
        config,
        build_random_params(get_layout_shapes(config)),
        objects=("object",),
        predicates=("on",),
        phrases=(Phrase("", "on"),),
        text_encoder=TRIGRAM_ENCODER,
    )


def _describe_missing_data_files(data_config: ConfigDict) -> list[str]:
    """Returns error messages for missing optional files, and a hint if any default file is missing."""
    missing_paths = {
        key: path
        for key in DEFAULT_DATA_FILES
        if (path := data_config[key]) and not Path(path).expanduser().exists()
    }
    messages = [
        f"data.{key}: {path} does not exist; set another file, or disable it with --config.data.{key}="
        for key, path in missing_paths.items()
        if key != "train"  # The trainer reports data.train.
    ]
    default_directory = Path(DEFAULT_DATA_FILES["train"]).parent
    if any(Path(path).parent == default_directory for path in missing_paths.values()):
        messages.append(
            "`python -m ovsgg_jax.data_prep.layout` downloads and writes the default files. "
            "To train without a download, use --config=layout:tiny"
        )
    return messages


def _select_trainable_params(params: Params) -> Params:
    return {name: value for name, value in params.items() if name not in _DERIVED_PARAMS}
