"""The tables of OvSGTR (Chen et al., ECCV 2024, arXiv 2311.10988). All values are the published ones.

The configs `ovd`, `ovr` and `ovdr` are the paper's open-vocabulary settings: novel objects (OvD), novel
predicates (OvR) and both (OvD+R). λ is the weight of the distillation loss.
"""

from ovsgg_jax.tables.table import Column, Paper, Row, RunSpec, Table

PAPER = Paper(
    # The authors' script uses 4 GPUs with 4 images each.
    default_overrides={"protocol": "published", "batch_size": "16"},
    # These must equal the descriptions that `datasets.formats.vg150` stores. The test split excludes the
    # images in Grounding DINO's pre-training data.
    split_descriptions={
        "validation": "VG150 validation",
        "test": "VG150 test, without the images that Grounding DINO saw (split_GLIPunseen)",
    },
    note="The protocol `published` is the authors', with its data leaks; see docs/reference/differences.md.",
)
_SWIN_T, _SWIN_B = "swint", "swinb"
_K_VALUES = 50, 100
_DISTILL_WEIGHT = 0.1  # the paper's default λ


def _build_closed_run(preset: str) -> RunSpec:
    return RunSpec("closed", preset, released_checkpoint=f"ovsgtr-closed-{preset}")


def _build_ovd_run(preset: str) -> RunSpec:
    return RunSpec("ovd", preset, released_checkpoint=f"ovsgtr-ovd-{preset}", tasks="sgdet,predcls")


def _build_coco_run(preset: str) -> RunSpec:
    """Pre-training on COCO's captions."""
    checkpoint = "ovsgtr-pretrain-swinb" if preset == _SWIN_B else ""  # The Swin-T checkpoint was withdrawn.
    return RunSpec("pretrain", preset, overrides=("data.train={coco}",), released_checkpoint=checkpoint)


def _build_student_run(config: str, preset: str, distill_weight: float = _DISTILL_WEIGHT) -> RunSpec:
    """Fine-tuning of the COCO model, which is also the teacher, with λ = `distill_weight`."""
    distillation = "features" if distill_weight else "none"
    overrides = f"loss.distillation={distillation}", f"loss.distill_weight={distill_weight}"
    if distill_weight == _DISTILL_WEIGHT:
        return RunSpec(config, preset, "", overrides, _build_coco_run(preset), f"ovsgtr-{config}-{preset}")
    return RunSpec(config, preset, f"lambda{distill_weight}", overrides, _build_coco_run(preset))


def _build_queries_run(query_count: int) -> RunSpec:
    return RunSpec("closed", _SWIN_T, f"queries{query_count}", (f"model.relation_queries={query_count}",))


def _build_subset_columns(title: str, subset: str) -> tuple[Column, Column]:
    return Column(f"{title} R", f"{subset}/R", _K_VALUES), Column(f"{title} mR", f"{subset}/mR", _K_VALUES)


_RECALL_COLUMNS = Column("R", "R"), Column("mR", "mR")
_OVERALL_RECALL_COLUMN = Column("All R", "R", _K_VALUES)
_NOVEL_PREDICATE_COLUMNS = _build_subset_columns("Novel predicates", "novel_relation")

TABLES = {
    "ovsgtr-1": Table(
        "OvSGTR, table 1: closed set",
        PAPER,
        _RECALL_COLUMNS,
        (
            Row("Swin-T", _build_closed_run(_SWIN_T), "27.0/35.8/41.3 5.0/7.2/8.8"),
            Row("Swin-B", _build_closed_run(_SWIN_B), "27.8/36.4/42.4 5.2/7.4/9.0"),
        ),
        notes=("The table `statistics` has the numbers of parameters. The paper's timings are omitted.",),
    ),
    "ovsgtr-2": Table(
        "OvSGTR, table 2: novel objects (OvD)",
        PAPER,
        (
            Column("PredCls all R", "predcls/R", _K_VALUES),
            Column("SGDet all R", "R", _K_VALUES),
            *_build_subset_columns("PredCls novel", "predcls/novel_object"),
            *_build_subset_columns("SGDet novel", "novel_object"),
        ),
        (
            Row("Swin-T", _build_ovd_run(_SWIN_T), "60.58/62.10 18.14/23.20 59.01/60.65 - 12.06/16.49 -"),
            Row("Swin-B", _build_ovd_run(_SWIN_B), "60.83/62.33 21.35/26.22 59.30/60.95 - 15.58/19.96 -"),
        ),
    ),
    "ovsgtr-3": Table(
        "OvSGTR, table 3: novel predicates (OvR)",
        PAPER,
        (_OVERALL_RECALL_COLUMN, *_NOVEL_PREDICATE_COLUMNS),
        (
            Row("Swin-T, λ = 0", _build_student_run("ovr", _SWIN_T, 0), "17.71/20.00 0.34/0.41 -"),
            Row("Swin-T", _build_student_run("ovr", _SWIN_T), "20.46/23.86 13.45/16.19 -"),
            Row("Swin-B, λ = 0", _build_student_run("ovr", _SWIN_B, 0), "18.58/20.84 0.08/0.10 -"),
            Row("Swin-B", _build_student_run("ovr", _SWIN_B), "22.89/26.65 16.39/19.72 -"),
        ),
    ),
    "ovsgtr-4": Table(
        "OvSGTR, table 4: novel objects and predicates (OvD+R)",
        PAPER,
        (
            _OVERALL_RECALL_COLUMN,
            *_build_subset_columns("Novel objects", "novel_object"),
            *_NOVEL_PREDICATE_COLUMNS,
        ),
        (
            Row(
                "Swin-T, λ = 0", _build_student_run("ovdr", _SWIN_T, 0), "7.88/10.06 6.82/9.23 - 0.00/0.00 -"
            ),
            Row("Swin-T", _build_student_run("ovdr", _SWIN_T), "13.53/16.36 14.37/17.44 - 9.20/11.19 -"),
            Row(
                "Swin-B, λ = 0",
                _build_student_run("ovdr", _SWIN_B, 0),
                "11.23/14.21 13.27/16.83 - 1.78/2.57 -",
            ),
            Row("Swin-B", _build_student_run("ovdr", _SWIN_B), "17.11/21.02 17.58/21.72 - 14.56/18.20 -"),
        ),
    ),
    "ovsgtr-5": Table(
        "OvSGTR, table 5: trained on captions alone",
        PAPER,
        _RECALL_COLUMNS,
        (
            Row(
                "Swin-B, VG captions",
                RunSpec("pretrain", _SWIN_B, "regions", ("data.train={regions}",)),
                "16.36/22.14/26.20 -",
            ),
            Row("Swin-T, COCO", _build_coco_run(_SWIN_T), "6.61/8.92/10.90 -"),
            Row("Swin-B, COCO", _build_coco_run(_SWIN_B), "6.88/9.30/11.48 -"),
            Row(
                "Swin-T, COCO + Flickr30k + SBU",
                RunSpec("pretrain", _SWIN_T, "three", ("data.train={coco},{flickr30k},{sbu}",)),
                "7.01/9.43/11.43 -",
            ),
        ),
        notes=("The authors grounded the VG captions with GLIP-L, which `ovsgg captions` does not support.",),
    ),
    "ovsgtr-6": Table(
        "OvSGTR, table 6: the weight of distillation (OvR)",
        PAPER,
        (_OVERALL_RECALL_COLUMN, *_NOVEL_PREDICATE_COLUMNS),
        (
            Row(
                "Before fine-tuning",
                _build_coco_run(_SWIN_T),
                "7.25/8.98 10.78/13.24 -",
                evaluation_run=_build_student_run("ovr", _SWIN_T),
            ),
            Row("λ = 0", _build_student_run("ovr", _SWIN_T, 0), "13.74/16.11 0.32/0.38 -"),
            Row("λ = 0.1", _build_student_run("ovr", _SWIN_T), "16.00/19.20 11.54/13.94 -"),
            Row("λ = 0.3", _build_student_run("ovr", _SWIN_T, 0.3), "14.35/17.04 10.71/12.71 -"),
            Row("λ = 0.5", _build_student_run("ovr", _SWIN_T, 0.5), "13.34/16.08 10.90/13.22 -"),
        ),
        "validation",
        ("The paper does not name the backbone; we use Swin-T. Each model was also selected on this data.",),
    ),
    "ovsgtr-queries": Table(
        "OvSGTR, figure 3: the number of relation queries (closed set)",
        PAPER,
        _RECALL_COLUMNS,
        (
            Row("None", _build_queries_run(0)),
            Row("1 query", _build_closed_run(_SWIN_T)),
            Row("4 queries", _build_queries_run(4)),
        ),
        "validation",
        ("The paper's text reports only that one query is best. We chose Swin-T and 4 queries.",),
    ),
}
