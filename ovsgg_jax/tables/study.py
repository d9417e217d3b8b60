"""An ablation study of DPA-SGG on any dataset: baselines, components, a sweep of λ, and added branches.

The model fuses the predicate scores of these branches:

- global: matches learned prompts to the full image.
- local: matches them to the subject's and the object's crops. λ is its weight against the global branch.
- name: matches both crops to the predicate's name alone, without training.
- layout: predicts from class names and boxes, without pixels.

The first two are the paper's, and their learned parameters are the prompt prefixes. Stage 1 trains them on
images, and stage 2 on generated text ("augmentation"). CLS is the paper's zero-shot baseline.
"""

import copy
import dataclasses
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
from etils import epath
from jaxtyping import Float
from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.evaluation import FrequencyBaseline
from ovsgg_jax.graphs import Names
from ovsgg_jax.methods.dpa.data import build_image_dataset, compute_mean_box_embedding
from ovsgg_jax.methods.dpa.fusion_tuning import (
    MAX_TUNING_IMAGES,
    ScoredImage,
    evaluate_fusions,
    score_images,
    tune_fusion,
)
from ovsgg_jax.methods.dpa.image_encoding import build_region_encoder, encode_images
from ovsgg_jax.methods.dpa.initialization import build_untrained_model, load_layout_branch
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import BranchScores, FusionConfig
from ovsgg_jax.methods.dpa.recipe import DpaRecipe
from ovsgg_jax.methods.layout.recipe import LayoutRecipe
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.tables.bootstrap import BOOTSTRAP_K, BootstrapEvaluator
from ovsgg_jax.tables.study_formatting import (
    PROTOCOL_TITLES,
    EvaluatorsByProtocol,
    format_comparison_table,
    format_recall_table,
)
from ovsgg_jax.training.config import build_common_config
from ovsgg_jax.training.trainer import load_run_inputs, run_training
from ovsgg_jax.training.training_graphs import select_training_graphs
from ovsgg_jax.training.vocabulary import collect_vocabulary, exclude_names
from ovsgg_jax.training.workdir import Workdir
from ovsgg_jax.weights.hub import resolve_model

StudyRows = dict[str, EvaluatorsByProtocol]
"""Results by row label. The labels are the keys of tables.json."""

_LOCAL_WEIGHTS = 0.0, 0.3, 0.5, 0.8, 1.0
_CLS_LABEL = "CLS: the predicate's name"


def run_study(config: ConfigDict, layout_config: ConfigDict, seed_count: int, workdir: str) -> int:
    """Trains and evaluates all rows of the study, prints the table and writes it as JSON.

    Args:
        config: The config of DPA-SGG.
        layout_config: The config of the layout branch. Its data and seed are taken from `config`.
        seed_count: The number of seeds. Each trains up to three runs; 0 evaluates only the baselines.
        workdir: The parent directory of the runs. Unfinished runs resume, and finished ones are reused.

    Returns:
        The exit status: 1 if an invalid image or record was skipped, and otherwise 0.

    Raises:
        InputError: A config or an input is invalid.
    """
    if config.method != "dpa":
        raise InputError(f"the study needs a DPA-SGG config, but got {config.name}; use --config=dpa")
    DpaRecipe.validate_config(config)
    LayoutRecipe.validate_config(layout_config)
    study = _Study(config, Workdir(workdir).path)
    seeds = range(config.seed, config.seed + seed_count)
    results: defaultdict[str, list[EvaluatorsByProtocol]] = defaultdict(list)
    for rows in [study.evaluate_baselines(), *(study.run_seed(seed, layout_config) for seed in seeds)]:
        for label, evaluators in rows.items():
            results[label].append(evaluators)
    reports = {
        label: [{protocol: evaluator.result() for protocol, evaluator in run.items()} for run in runs]
        for label, runs in results.items()
    }
    output_path = study.directory / ("tables.json" if seed_count else "baselines.json")
    output_path.write_text(json.dumps(reports, indent=1), encoding="utf-8")

    dataset = study.dataset
    print(
        f"\nPredCls, % at K = 20 / 50 / 100, on {len(dataset.test):,} test images. "
        f"Split: {dataset.class_split.name}."
    )
    if len(study.protocols) > 1:
        print("Base and Novel rank only those predicates, as in the paper. All ranks them together.")
    if seed_count > 1:
        print(f"Trained rows are means of {seed_count} seeds, ± the standard deviation of R@20.")
    print(f"\n{format_recall_table(reports, study.protocols)}")
    if len(study.protocols) > 1:
        _, base_predicates = dataset.base_vocabulary
        novel_predicates = exclude_names(dataset.vocabulary[1], base_predicates)
        print(
            f"\n% at K = {BOOTSTRAP_K}, ± the standard deviation over seeds. Δ is the difference from CLS, "
            "with its 95% bootstrap interval over images.\n"
        )
        print(format_comparison_table(results, _CLS_LABEL, base_predicates, novel_predicates))
    print(f"\nWrote {output_path}")
    return int(bool(study.skipped_inputs.messages or dataset.validation_log.errors))


class _Study:
    """Stores the encoded test and validation images, which all rows share."""

    def __init__(self, config: ConfigDict, directory: epath.Path) -> None:
        self._config, self.directory, self.skipped_inputs = config, directory, SkippedInputLog()
        inputs = load_run_inputs(DpaRecipe, config, directory, is_resuming=False)
        self.dataset = dataset = inputs.dataset
        if not dataset.test:
            raise InputError("data.test is empty: set it to a graph file")
        directory.mkdir(parents=True, exist_ok=True)
        self._encoder = inputs.resources.encoder
        _, self._predicates = dataset.vocabulary
        self.protocols = list(PROTOCOL_TITLES) if dataset.has_base_and_novel_predicates else ["standard"]
        region_encoder = build_region_encoder(config, self._encoder)
        self._test_images = list(encode_images(dataset.test, region_encoder, self.skipped_inputs))
        validation_graphs = dataset.base_validation[:MAX_TUNING_IMAGES]
        self._validation_images = list(encode_images(validation_graphs, region_encoder, self.skipped_inputs))

    @functools.cached_property
    def _mean_embedding(self) -> Float[np.ndarray, "embed_dim"]:
        graphs = select_training_graphs(self.dataset, self._config)
        images = encode_images(graphs, build_region_encoder(self._config, self._encoder), self.skipped_inputs)
        return compute_mean_box_embedding(build_image_dataset(images, collect_vocabulary(graphs)))

    def evaluate_baselines(self) -> StudyRows:
        """Evaluates the rows that need no training."""
        split = self.dataset.class_split
        rows = {"Frequency": self._evaluate_frequency_baseline(split.novel_predicates)}
        if self.dataset.has_base_and_novel_predicates:
            rows["Frequency, with novel annotations"] = self._evaluate_frequency_baseline(())
        model = build_untrained_model(self._config, self._encoder, prefix_length=0)
        # The CLS scores take the position of the layout branch, which is then used alone.
        cls_fusion = {_CLS_LABEL: _select_layout_branch(model.fusion)}
        return (
            rows
            | self._evaluate_scores(self._compute_cls_scores(), cls_fusion)
            | self._evaluate_model(model, {"Prompts with no prefix": model.fusion})
        )

    def run_seed(self, seed: int, layout_config: ConfigDict) -> StudyRows:
        """Trains both stages and the layout branch (`layout_config`) with `seed`, and evaluates them."""
        config, directory = copy.deepcopy(self._config), self.directory / f"seed-{seed}"
        augmentation, layout_source = config.data.augmentation, config.model.layout
        config.seed, config.data.augmentation = seed, ""
        config.model.update(layout="", name_branch=False)  # Neither branch affects the loss.
        model = _train_dpa(config, directory / "images")
        fusions = {"Local": _select_prompt_branches(model.fusion, 1), "+ global": model.fusion}
        rows = {}
        if augmentation:  # A separate run, so that the best checkpoint is selected within stage 2.
            model = self._tune_with_name_branch(model)
            if self._config.model.name_branch:
                fusions["+ name branch, without augmentation"] = model.fusion
            rows = self._evaluate_model(model, fusions)
            config.update(start=str(directory / "images"), steps=0, epochs=0)
            config.data.augmentation = augmentation
            # The workdir's name hashes the initial prefixes, which a longer stage 1 would change.
            model = _train_dpa(
                config, directory / f"text-{hash_repr(model.params['prefixes'].tobytes())[:8]}"
            )
            fusions = {"+ augmentation": model.fusion}

        if not layout_source:
            layout_config, layout_source = copy.deepcopy(layout_config), str(directory / "layout")
            layout_config.seed = seed
            layout_config.data.update({key: config.data[key] for key in build_common_config("layout").data})
            run_training(layout_config, layout_source, evaluate_test_split=False)
        layout = load_layout_branch(layout_source, self.dataset.class_split)
        fused_model = self._tune_with_name_branch(model.with_layout(layout))
        print(f"Seed {seed}: {fused_model.fusion}", flush=True)

        if self._config.model.name_branch:
            fusions["+ name branch"] = fused_model.fusion
        # The rows so far exclude the layout branch.
        fusions = {label: dataclasses.replace(fusion, layout_weight=0.0) for label, fusion in fusions.items()}
        fusions["+ layout"] = fused_model.fusion
        fusions |= {
            f"λ = {weight}": _select_prompt_branches(model.fusion, weight) for weight in _LOCAL_WEIGHTS
        }
        # The generated training text may have mentioned the novel predicates.
        if model.novel_names_known:
            fusions = {f"{label}, novel names known": fusion for label, fusion in fusions.items()}
        if self._config.model.name_branch:
            fusions["Name branch alone"] = dataclasses.replace(
                model.fusion, layout_weight=0.0, name_weight=1.0
            )
        fusions["Layout alone"] = _select_layout_branch(fused_model.fusion)
        return rows | self._evaluate_model(fused_model, fusions)

    def _tune_with_name_branch(self, model: DpaModel) -> DpaModel:
        """Adds the name branch unless the config disables it, and tunes the fusion of all branches."""
        if self._config.model.name_branch:
            model = model.with_name_branch(self._mean_embedding)
        _, base_predicates = self.dataset.base_vocabulary
        return tune_fusion(model, self._encoder, self._validation_images, base_predicates)

    def _build_evaluators(self) -> EvaluatorsByProtocol:
        return {
            name: BootstrapEvaluator(self._predicates, self.dataset.class_split, name)
            for name in self.protocols
        }

    def _evaluate_frequency_baseline(self, excluded_predicates: Names) -> EvaluatorsByProtocol:
        evaluators = self._build_evaluators()
        for evaluator in evaluators.values():
            unscored_predicates = tuple(
                itertools.filterfalse(evaluator.is_predicate_scored, self._predicates)
            )
            baseline = FrequencyBaseline(
                graph.without(
                    self.dataset.class_split.novel_objects, excluded_predicates + unscored_predicates
                )
                for graph in self.dataset.train
            )
            for graph in self.dataset.test:
                evaluator.add(graph, baseline.predict(graph))
        return evaluators

    def _compute_cls_scores(self) -> Iterator[ScoredImage]:
        """Sums the cosine similarities of both crops to the predicate's name, scaled to [0, 1]."""
        predicate_embeddings = self._encoder.embed_texts(self._predicates)
        predicate_count = len(self._predicates)
        for image in self._test_images:
            if image.embeddings is None:
                yield image, None
                continue
            padded_box_count = len(image.detections.valid_mask)
            cosines = np.resize(
                image.embeddings[1:] @ predicate_embeddings.T, (padded_box_count, predicate_count)
            )
            unused_cosines = np.zeros(predicate_count), np.zeros((padded_box_count, 2, predicate_count))
            yield image, BranchScores(*unused_cosines, (cosines[:, None] + cosines + 2) / 4)  # type: ignore[arg-type]

    def _evaluate_model(self, model: DpaModel, fusions: dict[str, FusionConfig]) -> StudyRows:
        return self._evaluate_scores(
            score_images(model, self._encoder, self._test_images, self._predicates), fusions
        )

    def _evaluate_scores(
        self, scored_images: Iterable[ScoredImage], fusions: dict[str, FusionConfig]
    ) -> StudyRows:
        rows = {label: self._build_evaluators() for label in fusions}
        trials = [(fusions[label], evaluator) for label in rows for evaluator in rows[label].values()]
        evaluate_fusions(scored_images, trials, self._predicates)
        return rows


def _train_dpa(config: ConfigDict, workdir: epath.Path) -> DpaModel:
    run_training(config, workdir, evaluate_test_split=False)
    return resolve_model(str(workdir)).require_class(DpaModel, str(workdir), "use an empty workdir")


def _select_prompt_branches(fusion: FusionConfig, local_weight: float) -> FusionConfig:
    return dataclasses.replace(fusion, local_weight=float(local_weight), layout_weight=0.0)


def _select_layout_branch(fusion: FusionConfig) -> FusionConfig:
    return dataclasses.replace(fusion, layout_weight=1.0)
