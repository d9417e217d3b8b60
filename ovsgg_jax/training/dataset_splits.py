"""Reads a run's annotations, and derives its vocabulary and its novel classes."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from ovsgg_jax.datasets.graph_index import read_graph_table
from ovsgg_jax.datasets.graph_table import GraphTable, concatenate_tables
from ovsgg_jax.datasets.reader import describe_split, read_split
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.evaluation import triplets_in
from ovsgg_jax.graphs import (
    SPLITS,
    VG150_OBJECTS,
    VG150_PREDICATES,
    ClassSplit,
    SceneGraph,
    Triplet,
    ValidationLog,
    read_names,
)
from ovsgg_jax.graphs.names import sort_names
from ovsgg_jax.training.leak_removal import remove_training_leaks
from ovsgg_jax.training.split_files import SplitFiles, uses_caption_labels
from ovsgg_jax.training.vocabulary import Vocabulary, collect_vocabulary, exclude_names


@dataclasses.dataclass(frozen=True)
class DatasetSplits:
    """The annotations of a run.

    Attributes:
        train: The training graphs, without images that are also validation or test images.
        validation: The validation graphs.
        test: The test graphs.
        vocabulary: All classes, base and novel.
        class_split: The novel classes.
        test_metadata: A description of `test`, which is added to every test report.
        original_train: The training graphs before validation and test images were removed.
        leak_counts: The number of training images removed as validation or test images, by reason.
        validation_log: The invalid records and dropped annotations of all files.
    """

    train: GraphTable
    validation: list[SceneGraph]
    test: list[SceneGraph]
    vocabulary: Vocabulary
    class_split: ClassSplit
    test_metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    original_train: GraphTable = dataclasses.field(default_factory=GraphTable)
    leak_counts: Counter[str] = dataclasses.field(default_factory=Counter)
    validation_log: ValidationLog = dataclasses.field(default_factory=ValidationLog)

    @property
    def base_vocabulary(self) -> Vocabulary:
        """The vocabulary without the novel classes."""
        objects, predicates = self.vocabulary
        base_objects = exclude_names(objects, self.class_split.novel_objects)
        return base_objects, exclude_names(predicates, self.class_split.novel_predicates)

    @property
    def has_base_and_novel_predicates(self) -> bool:
        return 0 < len(self.base_vocabulary[1]) < len(self.vocabulary[1])

    @property
    def base_validation(self) -> list[SceneGraph]:
        """The validation graphs without novel classes, so that model selection does not depend on them."""
        # `without` removes classes.
        return [
            graph.without(self.class_split.novel_objects, self.class_split.novel_predicates)
            for graph in self.validation
        ]

    def collect_seen_triplets(self) -> set[Triplet] | None:
        """Returns the training triplets within the vocabulary, or None if there is no training split."""
        # `triplets_in` collects the distinct name triplets.
        return triplets_in(self.train.filter_classes(*self.vocabulary, keep=True)) if self.train else None


def read_dataset_splits(
    data_config: ConfigDict, files: SplitFiles, extra_vocabulary: Vocabulary = ((), ())
) -> DatasetSplits:
    """Reads all splits. Invalid records are reported and skipped.

    The vocabulary has every class in the files. With caption labels (pseudo labels from `ovsgg captions`), it
    has only the classes of the validation and test splits, because the training vocabulary is too large to
    evaluate.

    Args:
        data_config: The `data` section of the config.
        files: The paths of each split.
        extra_vocabulary: Classes to add to the vocabulary. Ignored with caption labels.

    Raises:
        InputError: If a file has no relations, or the config's class lists do not match the data.
    """
    validation_log = ValidationLog(SkippedInputLog().record)
    graphs_by_file: dict[tuple[str, epath.Path], Sequence[SceneGraph]] = {}
    training_tables, empty_paths = [], []
    for split_name, paths in files.items():
        for path in paths:
            graphs: Sequence[SceneGraph]
            if split_name == "train":
                graphs = table = read_graph_table(path, split_name, validation_log)
                training_tables.append(table)
                has_relations = any(chunk.relation_mask.any() for chunk in table.chunks)
            else:
                graphs = list(read_split(path, split_name, validation_log))
                has_relations = any(graph.relations for graph in graphs)
            graphs_by_file[split_name, path] = graphs
            empty_paths += [] if has_relations else [str(path)]
    if empty_paths:
        raise InputError(f"no relations in {', '.join(empty_paths)}")
    original_train = concatenate_tables(training_tables)
    validation, test = (
        [graph for path in files.get(split_name, ()) for graph in graphs_by_file[split_name, path]]
        for split_name in ("validation", "test")
    )

    vocabularies = [collect_vocabulary(validation + test)]
    if not uses_caption_labels(data_config):
        vocabularies = [extra_vocabulary, collect_vocabulary(original_train), *vocabularies]
    vocabulary = _build_vocabulary(data_config, vocabularies)
    test_metadata = describe_split(files["test"][0], "test") if len(files.get("test", ())) == 1 else {}
    class_split = _build_class_split(data_config, vocabulary, original_train)
    train, leak_counts = remove_training_leaks(original_train, graphs_by_file)
    return DatasetSplits(
        train=train,
        validation=validation,
        test=test,
        vocabulary=vocabulary,
        class_split=class_split,
        test_metadata=test_metadata,
        original_train=original_train,
        leak_counts=leak_counts,
        validation_log=validation_log,
    )


def _build_vocabulary(data_config: ConfigDict, vocabularies: Sequence[Vocabulary]) -> Vocabulary:
    """Returns `data.objects` and `data.predicates`, each of which defaults to the union of `vocabularies`."""

    def resolve_names(key: str, data_names: tuple[str, ...], vg150_names: tuple[str, ...]) -> tuple[str, ...]:
        data_names = sort_names(data_names)
        names = read_names(data_config[key], vg150_names) if data_config[key] else data_names
        if unlisted_names := exclude_names(data_names, names):
            raise InputError(
                f"the data has {len(unlisted_names)} names that are not in data.{key}: "
                f"{', '.join(unlisted_names[:10])}"
            )
        return names

    objects, predicates = (sum(name_lists, ()) for name_lists in zip(*vocabularies, strict=True))
    return (
        resolve_names("objects", objects, VG150_OBJECTS),
        resolve_names("predicates", predicates, VG150_PREDICATES),
    )


def _build_class_split(
    data_config: ConfigDict, vocabulary: Vocabulary, training_graphs: Sequence[SceneGraph]
) -> ClassSplit:
    """Returns `data.split`, with its novel classes replaced by any that the config lists."""
    if data_config.split not in SPLITS:
        raise InputError(f"unknown data.split {data_config.split!r}; choose from {', '.join(SPLITS)}")
    class_split = SPLITS[data_config.split]
    for index, key in enumerate(("novel_objects", "novel_predicates")):
        if not data_config[key]:
            continue
        novel_names = read_names(data_config[key])
        known_names = vocabulary[index] + collect_vocabulary(training_graphs)[index]
        # A misspelled name would silently leave its class in the training data.
        if unknown_names := exclude_names(novel_names, known_names):
            raise InputError(f"data.{key} has names that are not in the data: {', '.join(unknown_names)}")
        class_split = dataclasses.replace(class_split, name="custom", **{key: novel_names})
    return class_split
