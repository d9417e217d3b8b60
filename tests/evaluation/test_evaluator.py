"""Tests `Evaluator` and `format_report` on small graphs.

R is recall, mR is mean recall over predicates, and ngR is recall with no graph constraint. `oracle` loads
stored reference data. The class split `ovdr` has novel objects and novel predicates.
The protocols "restricted-base" and "restricted-novel" evaluate only the base or the novel predicates.
"""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from ovsgg_jax.errors import InputError
from ovsgg_jax.evaluation import Evaluator, format_report
from ovsgg_jax.graphs import SPLITS, VG150_OBJECTS, ClassSplit, Node, Relation
from tests.evaluation import oracle
from tests.evaluation.graph_builders import HORSE, MAN, RIDING, WEARING, build_graph


def evaluate_image(ground_truth, prediction, *arguments, **options):
    evaluator = Evaluator(*arguments, **options)
    evaluator.add(ground_truth, prediction)
    return evaluator.result()


def test_mean_recall_averages_over_vocabulary():
    report = evaluate_image(
        build_graph(RIDING, WEARING), build_graph(RIDING), ["Riding", "wearing", "on", "in"]
    )
    assert (report["R@20"], report["mR@20"], report["mR_present@20"]) == (1 / 2, 1 / 4, 1 / 2)
    assert report["F1@20"] == pytest.approx(1 / 3)
    assert (report["predicates"], report["predicates_present"]) == (4, 2)
    assert (report["predicate/Riding/R@20"], report["predicate/on/R@20"]) == (1, None)
    assert evaluate_image(build_graph(RIDING, WEARING), build_graph(RIDING))["mR@20"] == 1 / 2


def test_evaluator_ignores_case_and_whitespace():
    prediction = build_graph(Relation(0, " RIDING", 1), objects=(replace(MAN, name="Man "), HORSE))
    assert evaluate_image(build_graph(RIDING), prediction)["R@20"] == 1


def test_unconstrained_recall_requires_multiple_predicates_per_pair():
    assert "ngR@20" not in evaluate_image(build_graph(RIDING), build_graph(RIDING, WEARING))
    report = evaluate_image(build_graph(RIDING), build_graph(Relation(0, "on", 1), RIDING))
    assert (report["R@20"], report["ngR@20"]) == (0, 1)


def test_evaluator_rejects_partially_scored_relations():
    with pytest.raises(InputError, match="1 of 2 predicted relations have no score"):
        evaluate_image(build_graph(RIDING), build_graph(RIDING, replace(WEARING, score=0.5)))


def test_published_protocol_merges_ground_truth_boxes():
    # The `published` protocol merges near-duplicate boxes, as the OvSGTR paper's code does.
    # The predicted box has IoU above 0.5 with the first box, and below 0.5 with its near-duplicate.
    man_nodes = Node("man", (0, 0, 99, 9)), Node("man", (0, 0, 104, 9))
    ground_truth = build_graph(Relation(2, "riding", 1), objects=(man_nodes[0], HORSE, man_nodes[1]))
    prediction = build_graph(RIDING, objects=(Node("man", (0, 0, 50, 9)), HORSE))
    assert evaluate_image(ground_truth, prediction)["R@20"] == 0
    assert evaluate_image(ground_truth, prediction, protocol="published")["R@20"] == 1


@pytest.mark.parametrize("protocol", ["unknown", "restricted-novel"])
def test_evaluator_rejects_invalid_protocol(protocol):
    with pytest.raises(InputError, match=protocol):
        Evaluator(protocol=protocol)


def test_evaluator_reports_none_without_images():
    report = Evaluator(["on"], SPLITS["ovdr"], seen_triplets=[], box_ap=True).result()
    assert {value for key, value in report.items() if "@" in key} == {None}
    assert json.loads(json.dumps(report)) == report


def test_evaluator_memory_is_constant():
    evaluator, retained_bytes = Evaluator(split=SPLITS["ovdr"], seen_triplets=[]), []
    for _ in range(3):
        tracemalloc.start()
        for _ in range(300):
            evaluator.add(build_graph(RIDING, WEARING), build_graph(RIDING))
        retained_bytes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert retained_bytes[-1] < 300 * 8  # Less than one pointer per image.


def test_box_ap_matches_single_coco_evaluation():
    def build_coco_dataset(graphs):
        nodes = [(image_id, node) for image_id, graph in enumerate(graphs) for node in graph.objects]
        boxes = [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": VG150_OBJECTS.index(node.name),
                "bbox": [*node.box[:2], *np.subtract(node.box[2:], node.box[:2]).tolist()],
                "area": 1,
                "score": node.score or 0,
            }
            for annotation_id, (image_id, node) in enumerate(nodes, 1)
        ]
        id_records = [{"id": index} for index in range(150)]
        return COCO({"images": id_records[: len(graphs)], "categories": id_records, "annotations": boxes})

    ground_truth_graphs, predictions = oracle.load_ground_truth()[:60], oracle.load_predictions("sgdet")[:60]
    reference = COCOeval_faster(
        build_coco_dataset(ground_truth_graphs), build_coco_dataset(predictions), "bbox"
    )
    reference.run()
    evaluator = Evaluator(box_ap=True)
    for ground_truth, prediction in zip(ground_truth_graphs, predictions, strict=True):
        evaluator.add(ground_truth, prediction)
    report = evaluator.result()
    assert 0 < report["AP"] < 1
    assert [report["AP"], report["AP50"], report["AP75"]] == pytest.approx(
        reference.stats[:3], abs=1e-9, rel=0
    )


def test_box_ap_requires_object_scores():
    assert "AP" not in evaluate_image(build_graph(RIDING), build_graph(RIDING), box_ap=True)


def test_format_report_includes_every_section():
    prediction = build_graph(RIDING, objects=(replace(MAN, score=0.9), replace(HORSE, score=0.8)))
    report = evaluate_image(
        build_graph(RIDING, WEARING), prediction, None, ClassSplit("custom", ("hat",)), box_ap=True
    )
    lines = [" ".join(line.split()) for line in format_report(report, per_predicate=True).splitlines()]
    assert lines[0] == "Protocol: standard. Split: custom. Images with relations: 1."
    assert {
        "R 50.00 50.00 50.00",
        "novel object mR undefined undefined undefined",
        "riding 100.00 100.00 100.00",
        "all 66.67 66.67 66.67",
        "base object 100.00 100.00 100.00",
        "novel object 0.00 0.00 0.00",
    } <= set(lines)
