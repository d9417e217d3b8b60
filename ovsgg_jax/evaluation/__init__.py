"""Scene graph metrics, as defined in docs/reference/metrics.md. This package does not import JAX."""

from ovsgg_jax.evaluation.evaluator import PROTOCOLS, Evaluator, Report, triplets_in
from ovsgg_jax.evaluation.file_evaluation import evaluate_files
from ovsgg_jax.evaluation.formatting import format_report
from ovsgg_jax.evaluation.frequency_baseline import FrequencyBaseline
from ovsgg_jax.evaluation.hicodet import HicoDetEvaluator
from ovsgg_jax.evaluation.open_images import OpenImagesEvaluator

__all__ = [
    "PROTOCOLS",
    "Evaluator",
    "FrequencyBaseline",
    "HicoDetEvaluator",
    "OpenImagesEvaluator",
    "Report",
    "evaluate_files",
    "format_report",
    "triplets_in",
]
