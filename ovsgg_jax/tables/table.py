"""Declarative types for a paper's table: its training runs, its metrics and the published values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class InputSpec(NamedTuple):
    """A dataset that tables can require, with the command that creates it."""

    default_path: str
    description: str
    created_by: str


def _build_pseudo_label_input(name: str, captions_description: str) -> InputSpec:
    created_by = "`ovsgg captions`, then `ovsgg prepare graphs`"
    return InputSpec(f"data/{name}-labels", f"pseudo labels of {captions_description}", created_by)


# Each key is also a command-line option.
INPUTS = {
    "data": InputSpec(
        "data/vg150",
        "the prepared VG150 dataset",
        "`python -m ovsgg_jax.data_prep.vg150` or `ovsgg prepare vg150`",
    ),
    "coco": _build_pseudo_label_input("coco", "COCO's captions"),
    "flickr30k": _build_pseudo_label_input("flickr30k", "Flickr30k's captions"),
    "sbu": _build_pseudo_label_input("sbu", "SBU's captions"),
    "regions": _build_pseudo_label_input("regions", "Visual Genome's region captions"),
    # A text scene is a short text with its triplets.
    "scenes": InputSpec("data/scenes", "DPA-SGG's text scenes", "`ovsgg augment`"),
}


@dataclass(frozen=True)
class RunSpec:
    """One training run. Rows and tables with an equal spec share its workdir.

    Attributes:
        config: The name of a file in configs/.
        preset: A preset of that config.
        variant: A suffix that distinguishes runs with the same config and preset.
        overrides: Config overrides as KEY=VALUE. In a value, {NAME} is the path of `INPUTS[NAME]`.
        pretraining_run: The run whose model initializes this one.
        released_checkpoint: The name of the authors' checkpoint of this run, if they released one.
        tasks: The value of `evaluation.tasks`.
    """

    config: str
    preset: str
    variant: str = ""
    overrides: tuple[str, ...] = ()
    pretraining_run: "RunSpec | None" = None
    released_checkpoint: str = ""
    tasks: str = "sgdet"

    @property
    def name(self) -> str:
        """The name that `--use` takes, and the prefix of the workdir's name."""
        return "-".join(filter(None, (self.config, self.preset, self.variant)))


@dataclass(frozen=True)
class Column:
    """One metric at several values of K. `metric` is a key of metrics.json without its `@K`."""

    title: str
    metric: str
    k_values: tuple[int, ...] = (20, 50, 100)

    @property
    def metric_keys(self) -> list[str]:
        """The keys of metrics.json that this column shows."""
        return [f"{self.metric}@{k}" for k in self.k_values]


@dataclass(frozen=True)
class Row:
    """One model's results.

    Attributes:
        label: The first cell, which `--rows` searches.
        run: The run that produces the model.
        published: The paper's values. Spaces separate the columns, and "-" marks one that the paper omits.
        evaluation_overrides: Config overrides, as KEY=VALUE, that apply only to the evaluation.
        evaluation_run: If set, the evaluation uses this run's config and class split instead of `run`'s.
    """

    label: str
    run: RunSpec
    published: str = ""
    evaluation_overrides: tuple[str, ...] = ()
    evaluation_run: RunSpec | None = None


@dataclass(frozen=True)
class Paper:
    """The experimental setup that all tables of one paper share.

    Attributes:
        default_overrides: Config overrides for all runs, unless the user sets the same keys.
        split_descriptions: For each split that the paper evaluates, its description in a prepared dataset.
        note: A sentence printed below each table.
        unhashed_overrides: Like `default_overrides`, but not part of the workdirs' names. They restore
            defaults of release 0.1.0, whose runs thus remain valid.
    """

    default_overrides: Mapping[str, str]
    split_descriptions: Mapping[str, str]
    note: str
    unhashed_overrides: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Table:
    """One table of `paper`, evaluated on the dataset split `split_name`. `notes` are printed below it."""

    title: str
    paper: Paper
    columns: tuple[Column, ...]
    rows: tuple[Row, ...]
    split_name: str = "test"
    notes: tuple[str, ...] = ()
