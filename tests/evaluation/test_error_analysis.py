"""Tests the example selection and memory use of `ErrorAnalysis`. The report's tests cover its counts."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.evaluation.error_analysis import ErrorAnalysis
from ovsgg_jax.graphs import Relation
from tests.evaluation.graph_builders import RIDING, WEARING, build_graph


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)).filter(any), min_size=1, max_size=20))
def test_error_analysis_best_and_worst_images_match_full_sort(counts):
    evaluator, analysis = Evaluator(), ErrorAnalysis(example_count=3)
    for image_id, (match_count, miss_count) in enumerate(counts):
        ground_truth = build_graph(*[RIDING] * match_count, *[WEARING] * miss_count, id=image_id)
        analysis.add(evaluator.add(ground_truth, build_graph(RIDING)))
    recalls = sorted(match_count / (match_count + miss_count) for match_count, miss_count in counts)
    best, worst = analysis.get_best_and_worst_images()
    assert [image.recall for image in best] == recalls[::-1][: len(best)]
    assert [image.recall for image in worst] == recalls[: len(worst)]
    assert len({image.ground_truth.id for image in best + worst}) == len(best + worst) > 0
    if sum(0 < recall < 1 for recall in recalls) >= 6:
        assert len(best) == len(worst) == 3


def test_error_analysis_memory_is_constant():
    evaluator, analysis = Evaluator(), ErrorAnalysis()

    def measure_memory_after(image_count):
        for _ in range(image_count):
            prediction = build_graph(Relation(0, "on", 1), WEARING)
            analysis.add(evaluator.add(build_graph(RIDING, WEARING), prediction))
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    initial_bytes, final_bytes = measure_memory_after(300), measure_memory_after(600)
    tracemalloc.stop()
    assert final_bytes - initial_bytes < 100 * 600  # Retaining an image would take several hundred bytes.
