"""The config of distillation and caption pre-training. The `ovsgtr_owlvit` method uses it too.

Caption labels are pseudo labels parsed from image captions. `LossConfig` defines the forms of distillation:
"scores", "features" and "labels" (soft labels of negative pairs only). The published protocol
(`config.protocol`) reproduces the authors' code.
"""

from collections.abc import Sequence

from ml_collections import ConfigDict

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.graphs import VG150_PREDICATES, Names, SceneGraph, deduplicate_names, read_names
from ovsgg_jax.language.common_predicates import list_common_predicates
from ovsgg_jax.methods.ovsgtr.data.name_sampling import NameSampler, PromptSampler, build_annotated_samplers
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.training.split_files import AUTO
from ovsgg_jax.training.vocabulary import Vocabulary, exclude_names, rank_names_by_frequency

# The keys under which a checkpoint stores the student's and the teacher's predicates.
TRAINED_PREDICATES_KEY, TEACHER_PREDICATES_KEY = "repertoire", "taught"

DISTILLATION_KEY_DESCRIPTIONS = {
    "teacher": "The model to distill from, in the form of `start`. Empty means `start`",
    "compare_every": "The number of steps between measurements of agreement with the teacher",
    "data.prompt_names": "The number of object classes, and of annotated predicates, that are sampled for "
    "each image's prompt. 0 means all. Caption labels need sampling",
    "data.teacher_predicates": "The predicates to retain: a list or a file, most frequent first. Empty means "
    "those that the teacher was trained on",
    "data.teacher_names": "The number of unannotated `data.teacher_predicates` in each image's prompt",
    "loss.distill_weight": "The weight of `features` distillation: the paper's λ",
    "loss.retain_weight": "The weight of `scores` distillation",
    "loss.discount_labels": "With `scores`, whether to lower the label of an annotated pair by the teacher's "
    "highest probability of an unannotated predicate",
    "loss.pairs_per_image": "Negative pairs are sampled until an image has this many pairs",
    "loss.negatives_per_edge": "The minimum number of negative pairs for each annotated pair",
}


def add_distillation_config(config: ConfigDict) -> None:
    """Adds the keys for the initial weights, the teacher and prompt sampling to the unlocked `config`."""
    config.start = config.teacher = ""
    config.compare_every = 100
    config.data.prompt_names = 0
    config.data.teacher_predicates = ""
    config.data.teacher_names = 32


def configure_caption_training(config: ConfigDict) -> None:
    """Modifies `config` to train on caption labels."""
    config.data.prompt_names = 80
    # A caption mentions few of an image's relations, so few unannotated pairs are used as negatives.
    config.loss.update(pairs_per_image=0, negatives_per_edge=3)


def build_loss_config(config: ConfigDict) -> LossConfig:
    """Returns `config.loss`, with distillation "auto" resolved for `config.protocol`."""
    fields = config.loss.to_dict()
    if fields["distillation"] == AUTO:
        fields["distillation"] = "features" if is_published_protocol(config.protocol) else "scores"
    return LossConfig(**fields)


def get_teacher_predicates(config: ConfigDict, trained_predicates: Names) -> Names:
    """Returns the predicates on which the student may be compared with the teacher.

    They are `data.teacher_predicates` of `config`, or else the teacher's `trained_predicates`, or else a list
    of common English predicates. The dataset's vocabulary is never read, since it would leak the novel ones.
    """
    if config.data.teacher_predicates:
        return read_names(config.data.teacher_predicates, VG150_PREDICATES)
    return trained_predicates or list_common_predicates()


def build_prompt_sampler(
    config: ConfigDict,
    graphs: Sequence[SceneGraph],
    annotated_vocabulary: Vocabulary,
    teacher_predicates: Names,
) -> PromptSampler:
    """Returns the sampler of each training image's prompt.

    Args:
        config: Provides the sample sizes and the form of distillation.
        graphs: The training annotations.
        annotated_vocabulary: The classes that annotations supervise.
        teacher_predicates: The result of `get_teacher_predicates`. Only "scores" distillation samples them.
    """
    objects, predicates = annotated_vocabulary
    sample_size = config.data.teacher_names if build_loss_config(config).distillation == "scores" else 0
    unannotated_predicates = exclude_names(teacher_predicates, predicates) if sample_size else ()
    return PromptSampler(
        *build_annotated_samplers(graphs, objects, predicates, config.data.prompt_names),
        NameSampler(unannotated_predicates, sample_size, by_rank=True),
    )


def merge_trained_predicates(graphs: Sequence[SceneGraph], inherited_predicates: Names) -> Names:
    """Returns the predicates of `graphs`, most frequent first, and then the other `inherited_predicates`."""
    return deduplicate_names(rank_names_by_frequency(graphs)[1] + inherited_predicates)
