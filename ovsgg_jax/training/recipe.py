"""The interface between the trainer and a method.

The static state is what stays constant during a run, such as the frozen parameters.
"""

import abc
import contextlib
import dataclasses
import functools
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import optax
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.evaluation import Report
from ovsgg_jax.graphs import ClassSplit, SceneGraph, ValidationLog
from ovsgg_jax.graphs.validation import format_counts
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.leak_removal import remove_leaks
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.model_evaluation import evaluate_model
from ovsgg_jax.training.sharding import make_mesh
from ovsgg_jax.weights.stored_model import StoredModel


@dataclasses.dataclass
class InputErrorCollector:
    """Collects the errors in a run's inputs, so that they are reported together."""

    messages: list[str] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def collect_errors(self, input_name: str) -> Iterator[None]:
        """Catches an InputError in the block, and records its message prefixed with `input_name`."""
        try:
            yield
        except InputError as error:
            self.messages.append(f"{input_name}: {error}")

    def raise_if_any(self) -> None:
        """Raises one InputError that lists all recorded messages, if there are any."""
        if self.messages:
            raise InputError("\n- ".join(["cannot start.", *self.messages]))


@dataclasses.dataclass(frozen=True)
class InitialWeights[Model]:
    """The trained models that a new run loads.

    Attributes:
        start: The initial checkpoint, `config.start`, or None for random initialization.
        teacher: The model to distill from, or None to train without distillation.
    """

    start: Model | None = None
    teacher: Model | None = None


@dataclasses.dataclass(frozen=True)
class Recipe[Resources, Model](abc.ABC):
    """Defines how one method is trained. The trainer provides the loop, checkpoints and evaluation.

    The trainer calls these in order:

    1. `validate_config` and `load_resources`.
    2. For a new run: `prepare_pretraining` and `load_initial_weights`.
    3. The constructor.
    4. `initialize_params` for a new run, or `get_trainable_shapes` to restore a checkpoint.
    5. `build_task`.

    Attributes:
        config: The config, with `steps` and `batch_size` resolved.
        dataset: All splits, including the novel classes.
        training_graphs: The training graphs, without the novel classes.
        resources: The result of `load_resources`.
        skipped_inputs: Reports unreadable inputs. Any entry makes the exit status 1.
        requires_images: Whether the method reads images, which must then all exist.
        validation_task: The key of `model_evaluation.TASKS` whose R@50 selects the best model.
    """

    config: ConfigDict
    dataset: DatasetSplits
    training_graphs: Sequence[SceneGraph]
    resources: Resources
    skipped_inputs: SkippedInputLog = dataclasses.field(default_factory=SkippedInputLog)

    requires_images: ClassVar[bool]
    validation_task: ClassVar[str]

    @classmethod
    @abc.abstractmethod
    def validate_config(cls, config: ConfigDict) -> None:
        """Raises InputError if `config` is invalid. Runs before any data or weights are loaded."""

    @classmethod
    def load_resources(
        cls, config: ConfigDict, dataset: DatasetSplits | None, errors: InputErrorCollector
    ) -> Resources | None:
        """Loads and checks what both new and resumed runs need, such as a frozen encoder.

        Args:
            config: The validated config.
            dataset: The data, or None if `errors` already has an error about it.
            errors: Receives the errors, after which the trainer stops.

        Returns:
            The value of `self.resources`. None if the method needs none, or after an error.
        """
        return None

    @classmethod
    def prepare_pretraining(
        cls, config: ConfigDict, workdir_path: epath.Path, errors: InputErrorCollector
    ) -> ConfigDict | None:
        """Returns the config of a run that must first train the model for `config.start`, if there is one.

        Args:
            config: The validated config of the main run.
            workdir_path: The workdir of the main run, which may store generated data.
            errors: The errors so far. An implementation raises them before it writes any file.
        """
        return None

    @classmethod
    def load_initial_weights(
        cls,
        config: ConfigDict,
        dataset: DatasetSplits | None,
        resources: Resources | None,
        errors: InputErrorCollector,
    ) -> InitialWeights[Model]:
        """Loads the initial models of a new run. A resumed run reads its checkpoints instead.

        Args:
            config: The validated config.
            dataset: The data, or None if `errors` already has an error about it.
            resources: The result of `load_resources`.
            errors: Receives the errors, after which the trainer stops.
        """
        return InitialWeights()

    @classmethod
    def apply_evaluation_overrides(
        cls, model: StoredModel, config: ConfigDict, overridden_keys: Container[str]
    ) -> StoredModel:
        """Returns `model` with the values of `config` that apply at inference, for `--mode=eval`.

        Args:
            model: The model to evaluate. It may be of another method if it comes from `config.start`.
            config: The evaluation config.
            overridden_keys: The dotted keys set on the command line.
        """
        return model

    @property
    @abc.abstractmethod
    def optimizer(self) -> optax.GradientTransformation:
        """The optimizer of the trainable parameters, including its learning rate schedule."""

    @abc.abstractmethod
    def initialize_params(self, initial_weights: InitialWeights[Model]) -> tuple[Params, StaticState]:
        """Returns the trainable parameters and the static state of a run that has `initial_weights`."""

    @abc.abstractmethod
    def get_trainable_shapes(self) -> Params:
        """Returns the shapes and dtypes of the trainable parameters."""

    @abc.abstractmethod
    def build_task(self, static_state: StaticState) -> TrainingTask:
        """Returns the train step, the batches and the callbacks for the new or restored `static_state`."""

    @property
    def stage_last_steps(self) -> tuple[int, ...]:
        """The last step of each stage, such as DPA-SGG's image and text stages. Each is a validation step."""
        return (self.config.steps,)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return make_mesh(self.config.get("fsdp", 1))

    def report_images_over_max_boxes(self) -> None:
        """Prints the number of training images that have more than `data.max_boxes` boxes, if any."""
        max_boxes = self.config.data.max_boxes
        box_counts = build_graph_table(self.training_graphs).count_items("objects")
        if image_count := int((box_counts > max_boxes).sum()):
            print(f"{image_count:,} images have over {max_boxes} boxes; each epoch samples that many")

    def read_extra_graphs(self, key: str) -> list[SceneGraph]:
        """Reads the optional training file `config.data[key]`, without validation and test images."""
        if not self.config.data[key]:
            return []
        log = ValidationLog(self.skipped_inputs.record)
        graphs = list(read_split(Path(self.config.data[key]).expanduser(), "train", log))
        graphs, leak_counts = remove_leaks([graphs], [self.dataset.validation, self.dataset.test])
        if summary := format_counts(leak_counts + log.dropped):
            print(f"Excluded from data.{key}: {summary}", flush=True)
        return graphs

    def validate_model(self, model: StoredModel) -> Report:
        """Evaluates `model` on the validation split.

        Novel classes are included only with `protocol=published`, which follows OvSGTR's original code.
        """
        dataset = self.dataset
        if is_published_protocol(self.config.protocol):
            graphs, vocabulary, split = dataset.validation, dataset.vocabulary, dataset.class_split
        else:
            graphs, vocabulary, split = dataset.base_validation, dataset.base_vocabulary, ClassSplit("base")
        return evaluate_model(
            model, graphs, vocabulary, split, self.config, self.validation_task, self.skipped_inputs
        )
