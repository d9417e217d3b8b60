"""The tables of DPA-SGG (anonymous, with no public code). All values are the published ones.

The global branch scores predicates on the full image, and the local branch on the subject's and object's
crops. λ is the weight of the local branch. Stage 1 trains on images, and stage 2 on generated text.
"""

from ovsgg_jax.tables.table import Column, Paper, Row, RunSpec, Table

PAPER = Paper(
    default_overrides={"protocol": "standard"},
    # The paper follows SDSGG, an earlier method, which tests on all of VG150's test images.
    # This must equal the description that `datasets.formats.vg150` stores. The test split includes the
    # images in Grounding DINO's pre-training data.
    split_descriptions={"test": "VG150 test, with the images that Grounding DINO saw in pre-training"},
    note="Base and Novel each rank only their own predicates, so the two never compete.",
    # The name branch is this project's addition to the paper's model.
    unhashed_overrides={"model.name_branch": "False"},
)
_TASKS = "predcls-base,predcls-novel"
_IMAGE_STAGE = RunSpec("dpa", "clip", "images", ("data.augmentation=",), tasks=_TASKS)
# A separate run, so that the best checkpoint is selected within stage 2.
_TEXT_STAGE = RunSpec(
    "dpa", "clip", "text", ("data.augmentation={scenes}", "steps=0", "epochs=0"), _IMAGE_STAGE, tasks=_TASKS
)
_COLUMNS = (
    Column("Base R", "R"),
    Column("Base mR", "mR"),
    Column("Novel R", "predcls-novel/R"),
    Column("Novel mR", "predcls-novel/mR"),
)
_PUBLISHED_BASE = "42.42/53.63/59.03 10.53/15.00/17.73"
_PUBLISHED_FULL_MODEL = f"{_PUBLISHED_BASE} 26.53/31.77/34.70 25.94/30.78/33.58"
_PUBLISHED_NOVEL_AT_LAMBDA_03 = "25.25/32.86/36.75 24.48/31.47/35.44"


def _build_local_weight_row(label: str, run: RunSpec, local_weight: float, published_values: str) -> Row:
    """Evaluates `run` at λ = `local_weight`. λ is not in the loss, so all values share one model."""
    return Row(label, run, published_values, (f"model.local_weight={local_weight}",))


TABLES = {
    "dpa-1": Table(
        "DPA-SGG, table 1: base and novel predicates",
        PAPER,
        _COLUMNS,
        (Row("DPA-SGG", _TEXT_STAGE, f"{_PUBLISHED_BASE} {_PUBLISHED_NOVEL_AT_LAMBDA_03}"),),
        notes=("All runs use λ = 0.8. The published novel results are those of λ = 0.3 in table 3.",),
    ),
    "dpa-2": Table(
        "DPA-SGG, table 2: components",
        PAPER,
        _COLUMNS,
        (
            _build_local_weight_row(
                "Local",
                _IMAGE_STAGE,
                1.0,
                "38.36/48.75/54.36 6.12/10.26/12.92 21.59/26.04/28.16 21.22/26.13/28.35",
            ),
            Row(
                "+ global",
                _IMAGE_STAGE,
                "40.05/50.87/57.94 7.31/11.97/14.42 23.05/28.13/30.96 22.82/27.45/29.87",
            ),
            Row("+ augmentation", _TEXT_STAGE, _PUBLISHED_FULL_MODEL),
        ),
    ),
    "dpa-3": Table(
        "DPA-SGG, table 3: the weight of the local branch",
        PAPER,
        _COLUMNS,
        tuple(
            _build_local_weight_row(f"λ = {weight}", _TEXT_STAGE, weight, published_values)
            for weight, published_values in {
                0.0: "26.73/37.45/43.48 5.75/9.29/11.93 24.85/30.68/34.32 23.65/29.56/33.09",
                0.3: f"36.89/47.58/52.86 8.13/11.76/14.28 {_PUBLISHED_NOVEL_AT_LAMBDA_03}",
                0.5: "40.82/51.99/57.28 9.43/13.50/16.11 25.76/31.78/35.63 25.16/30.68/34.56",
                0.8: _PUBLISHED_FULL_MODEL,
                1.0: "26.73/37.45/43.47 5.75/9.29/11.93 27.12/32.07/34.77 25.64/30.77/33.33",
            }.items()
        ),
        notes=("The published base results for λ = 1.0 repeat those for 0.0, probably by a copying error.",),
    ),
}
