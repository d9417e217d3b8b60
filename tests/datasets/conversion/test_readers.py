"""The readers of users' annotation formats, through `ovsgg convert-graphs`."""

from pathlib import Path

import numpy as np
import pytest

from ovsgg_jax.graphs import read_graphs
from tests.datasets.conversion.sources import convert_sources, list_boxes, write_image, write_text

CUP, TABLE = ("cup", 10, 20, 50, 60), ("table", 0, 50, 200, 100)
COCO = {
    "images": [{"id": 3, "file_name": "a.jpg", "width": 200, "height": 100}],
    "annotations": [
        {
            "id": 8,
            "image_id": 3,
            "category_id": 5,
            "bbox": [10, 20, 40, 40],
            "segmentation": [[10, 20, 50, 20, 50, 60, 10, 60]],
        },
        {"id": 9, "image_id": 3, "category_id": 5, "bbox": [0, 0, 9, 9], "iscrowd": 1},
        {"id": 4, "image_id": "3", "category_id": 0, "bbox": [0, 50, 200, 50]},
    ],
    "categories": [{"id": 5, "name": "cup"}, {"id": 0, "name": "table"}],
    "rel_annotations": [{"id": 0, "image_id": 3, "subject_id": 8, "predicate_id": 0, "object_id": 4}],
    "rel_categories": [{"id": 0, "name": "on"}],
}
VOC = """<annotation><filename>old-name.jpg</filename><size><width>0</width><height>0</height></size>
<object><name>cup</name>
<part><name>handle</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>
<bndbox><xmax>50</xmax><xmin>10.0</xmin><ymax> 60 </ymax><ymin>20</ymin></bndbox></object>
<object><name>table</name><bndbox><xmin>0</xmin><ymin>50</ymin><xmax>200</xmax><ymax>100</ymax></bndbox></object>
</annotation>"""
SGDET_ANNOTATE_RECORD = {
    "image-name": "C:\\Users\\me\\a.jpg",
    "width": 200,
    "height": 100,
    "boxes_1024": [[153.6, 204.8, 204.8, 204.8], [512, 384, 1024, 256]],
    "labels": [2, 1],
    "relationships": [[0, 1]],
    "predicates": [1],
}
RELATION_CSV = (
    "image,subject,predicate,object,subject_x1,subject_y1,subject_x2,subject_y2,object_x1,object_y1,object_x2,"
    "object_y2\na.jpg,cup,on,table,10,20,50,60,0,50,200,100\na.jpg,Cup,,,10,20,50,60\n"
)


def build_region(region_id, name, x, y, width, height, rotation=0):
    value = {
        "x": x,
        "y": y,
        "width": width,
        "height": height,
        "rotation": rotation,
        "rectanglelabels": [name],
    }
    return {
        "id": region_id,
        "type": "rectanglelabels",
        "original_width": 200,
        "original_height": 100,
        "value": value,
        "score": 0.5,
    }


def build_task(*results, **annotation_fields):
    results = [build_region("c", "cup", 5, 20, 20, 40), build_region("t", "table", 0, 50, 100, 50), *results]
    annotations = [{"result": results, **annotation_fields}]
    return {
        "id": 1,
        "data": {"photo": "/data/upload/2/0a1b2c3d-a.jpg"},
        "annotations": annotations,
        "predictions": [4],
    }


def build_relation(from_id, to_id, direction, *labels):
    return {"type": "relation", "from_id": from_id, "to_id": to_id, "direction": direction, "labels": labels}


# The annotation files of each format. All describe the same image, images/a.jpg.
SOURCES = {
    "coco": {"instances.json": COCO},
    "yolo": {
        "data.yaml": "path: /content/dataset\ntrain: ../images\nnames: [table, cup]\n",
        "labels/a.txt": "1 0.15 0.4 0.2 0.4\n\n0\t0.5 0.75 1 0.5 ",
    },
    "voc": {"Annotations/a.xml": VOC},
    "csv": {"relations.csv": RELATION_CSV},
    "label-studio": {"export.json": [build_task(build_relation("t", "c", "left", "on"))]},
    "sgdet-annotate": {
        "a.json": SGDET_ANNOTATE_RECORD,
        "labels.json": {"table": 1, "cup": 2},
        "relationships.json": {"on": 1},
    },
}


def write_source(format_name, old="", new=""):
    write_image("source/images/a.jpg")
    for name, content in SOURCES[format_name].items():
        write_text(path := Path("source", name), content)
        path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))


@pytest.mark.parametrize("format_name", SOURCES)
def test_readers_return_same_graph(run_cli, format_name):
    write_source(format_name)
    result, (graph,) = convert_sources(run_cli, format_name, "source")
    assert (result.status, result.stderr) == (0, "")
    assert (graph.image, graph.width, graph.height) == (str(Path("source/images/a.jpg").resolve()), 200, 100)
    assert list_boxes(graph) == [CUP, TABLE]
    assert [node.score for node in graph.objects] == [None, None]
    expected_triplets = [] if format_name in ("yolo", "voc") else [("cup", "on", "table")]
    # `triplet` returns a relation's three names.
    assert list(map(graph.triplet, graph.relations)) == expected_triplets


@pytest.mark.parametrize(
    ("format_name", "old", "new", "message"),
    [
        ("coco", '"category_id": 5', '"category_id": 6', "annotations record 1: category_id: 6 is not an id"),
        ("coco", '"object_id": 4', '"object_id": 1', "object_id: 0 annotations of this image have the id 1"),
        ("coco", '"id": 9', '"id": 8', "subject_id: 2 annotations of this image"),
        ("coco", '"id": 5', '"id": 0', "categories record 2: id: 0 is also the id of 'cup'"),
        ("coco", '"width": 200', '"width": 50', "is 200x100 when upright"),
        ("yolo", "1 0.15", "2 0.15", "a.txt, line 1: class 2 has no name"),
        ("yolo", "0.15 0.4", "30 40", "line 1: expected normalized coordinates"),
        ("yolo", "0.15", "nan", "line 1: expected normalized coordinates"),
        ("yolo", "0.15", "0,15", "line 1: expected numbers separated by spaces"),
        ("yolo", "0.2 0.4", "0.2 0.4 0.9 1", "a box with a score and a track id"),
        ("yolo", "names", "nc: 3\nnames", "nc is 3, but there are 2 names"),
        ("yolo", "../images", "other", "train: found no images in other"),
        ("voc", "<xmax>50</xmax>", "", "a.xml: object 1: xmax: Field required"),
        ("voc", "</annotation>", "", "a.xml: not valid XML"),
        ("csv", "10,20", '"1,010",20', "line 2: subject_x1: 1,010 may have a thousands separator"),
        ("csv", "10,20", "10,5,20", "line 2: it has more cells than the header"),
        ("csv", "10,20", ",20", "line 2: subject_x1: the cell is empty"),
        ("csv", "Cup,,", "Cup,on,", "line 3: the predicate 'on' needs a subject and an object"),
        ("csv", "object_y2", "object_y2,Image", "two columns are named 'Image'"),
        ("csv", "predicate", "verb", "found no header"),
        ("label-studio", '"data"', '"image"', "not as JSON-MIN"),
        ("label-studio", '"left"', '"up"', "record 1: annotations[0].result[2].direction"),
        ("sgdet-annotate", '"cup": 2', '"cup": 3', "a.json: 2 is not an id in labels.json"),
        ("sgdet-annotate", '"predicates": [', '"predicates": [1,', "has 1 entries, but predicates has 2"),
    ],
)
def test_readers_report_location_and_cause_of_error(run_cli, format_name, old, new, message):
    write_source(format_name, old, new)
    result, graphs = convert_sources(run_cli, format_name, "source")
    assert (result.status, graphs) == (2, None)
    assert message in result.stderr


def test_coco_reader_keeps_ids_and_masks_and_counts_crowds(run_cli):
    write_source("coco")
    result, (graph,) = convert_sources(run_cli, "coco", "source")
    expected_mask = np.zeros((100, 200), bool)
    expected_mask[20:60, 10:50] = True
    np.testing.assert_array_equal(graph.objects[0].mask.to_array(), expected_mask)
    assert (graph.id, [node.id for node in graph.objects]) == (3, [8, 4])
    assert "1 crowd regions" in result.stdout


def test_coco_reader_reads_results_instead_of_annotations(run_cli):
    write_source("coco")
    write_text("results.json", [{"image_id": 3, "category_id": 0, "bbox": [1, 2, 3, 4], "score": 0.25}])
    _, (graph,) = convert_sources(run_cli, "coco", "results.json", "source/instances.json", "source")
    assert (list_boxes(graph), graph.objects[0].score, graph.relations) == ([("table", 1, 2, 4, 6)], 0.25, ())
    assert "lists its images and categories" in convert_sources(run_cli, "coco", "results.json")[0].stderr


@pytest.mark.parametrize(("orientation", "stored_size"), [(6, (100, 200)), (3, (200, 100))])
def test_yolo_reader_scales_to_upright_image_and_warns(run_cli, orientation, stored_size):
    write_source("yolo")
    write_image("source/images/a.jpg", stored_size, orientation)
    result, (graph,) = convert_sources(run_cli, "yolo", "source")
    assert list_boxes(graph) == [CUP, TABLE]
    assert "1 images have an EXIF rotation" in result.stderr


@pytest.mark.parametrize(
    ("config", "line", "score"),
    [
        ("", "0 0.15 0.4 0.2 0.4 0.5", 0.5),
        ("", "0 0.05 0.2 0.25 0.2 0.1 0.6", None),
        ("", "0 0.05 0.2 0.25 0.2 0.1 0.6 0.5", 0.5),
        ("kpt_shape: [2, 3]", "0 0.15 0.4 0.2 0.4 0.1 0.3 2 0 0 0", None),
    ],
)
def test_yolo_reader_reads_scores_polygons_and_keypoints(run_cli, config, line, score):
    write_image("a.b.jpg")
    write_text("a.b.txt", line)
    write_text("data.yaml", f"names:\n  0: no\n{config}")
    _, (graph,) = convert_sources(run_cli, "yolo", "data.yaml")
    assert (list_boxes(graph), graph.objects[0].score) == ([("no", *CUP[1:])], score)


def test_yolo_reader_reports_unpaired_images_and_labels(run_cli):
    for name in ("a", "b"):
        write_image(f"{name}.jpg")
    for name, text in (("a", "2 0.15 0.4 0.2 0.4"), ("c", ""), ("classes", "table\n\ncup\n")):
        write_text(f"{name}.txt", text)
    result, graphs = convert_sources(run_cli, "yolo", ".")
    assert list(map(list_boxes, graphs)) == [[CUP], []]
    assert "1 images have no label file" in result.stderr
    assert "1 label files with no image" in result.stdout


def test_voc_reader_uses_image_sets_as_splits(run_cli):
    for name, split in (("a", "trainval"), ("b", "test")):
        write_image(f"voc/JPEGImages/{name}.jpg")
        write_text(f"voc/Annotations/{name}.xml", VOC)
        write_text(f"voc/ImageSets/Main/{split}.txt", f"{name}\n")
    run_cli("convert-graphs", "voc", "--from=voc", "--out=out")
    stems = {
        path.stem: [Path(graph.image).stem for graph in read_graphs(path)] for path in Path("out").iterdir()
    }
    assert stems == {"train": ["a"], "test": ["b"]}


@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.jpg,200,100,cup,10.125,20,50,60.5\n",
        "sep=;\nBoxes;;\nImage;Label;X1;X2;Y1;Y2;;\n;;;\na.jpg; cup ;10,125;50;20;60,5;;\n",
        "image\tname\tx1\ty1\tx2\ty2\na.jpg\tcup\t10.125\t20\t50\t60.5",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncup,10.125,20,39.875,40.5,a.jpg\n",
    ],
)
def test_csv_reader_reads_box_tables(run_cli, text):
    write_image("a.jpg")
    write_text("boxes.csv", text)
    result, (graph,) = convert_sources(run_cli, "csv", "boxes.csv")
    assert (result.stderr, graph.width, list_boxes(graph)) == ("", 200, [("cup", 10.125, 20, 50, 60.5)])


def test_csv_reader_rejects_object_edited_in_only_one_row(run_cli):
    write_image("a.jpg")
    header, first_row, _ = RELATION_CSV.splitlines()
    write_text("a.csv", f"{header},subject_index\n{first_row},0\n{first_row.replace('cup', 'mug')},0\n")
    assert (
        "line 3: subject: an earlier row has another name"
        in convert_sources(run_cli, "csv", "a.csv")[0].stderr
    )


def test_csv_reader_reads_dataframe_export(run_cli):
    write_source("coco")
    _, (graph,) = convert_sources(run_cli, "coco", "source")
    graph.to_dataframe().to_csv("table.csv")
    _, (converted_graph,) = convert_sources(run_cli, "csv", "table.csv")
    assert (list_boxes(converted_graph), converted_graph.relations) == ([CUP, TABLE], graph.relations)


def test_label_studio_reader_reads_directions_and_rotations(run_cli):
    write_image("a.jpg")
    results = [build_region("r", "pen", 50, 10, 20, 10, rotation=90), build_relation("c", "t", "bi", "near")]
    results += [build_relation("r", "t", "right", "on", "over"), build_relation("r", "c", "right")]
    write_text("export.json", [build_task(*results)])
    result, (graph,) = convert_sources(run_cli, "label-studio", "export.json", ".")
    assert list_boxes(graph)[2] == ("pen", 90, 10, 100, 50)
    assert str(graph) == "cup - near - table\ntable - near - cup\npen - on - table\npen - over - table"
    assert "1 relations with no label" in result.stdout


def test_label_studio_reader_uses_only_latest_submitted_annotation(run_cli):
    task = build_task(updated_at="2026-02-01T00:00:00Z")
    task["annotations"] += [{"result": [], "updated_at": "2026-01-01T00:00:00Z"}]
    unreviewed_task = task | {"annotations": [], "predictions": task["annotations"]}
    write_text("export.json", [task, build_task(was_cancelled=True), unreviewed_task])
    result, (graph,) = convert_sources(run_cli, "label-studio", "export.json")
    assert list_boxes(graph) == [CUP, TABLE]
    assert "2 tasks with no submitted annotation" in result.stdout


def test_sgdet_annotate_reader_matches_real_graph_files(run_cli, real_data):
    directory = real_data / "spatial_robot"
    result, graphs = convert_sources(run_cli, "sgdet-annotate", directory)
    assert (result.status, result.stdout.splitlines()[1].split()) == (
        0,
        ["train", "637", "5,816", "6,929", "0"],
    )
    graphs_by_image = {graph.image: graph for graph in graphs}
    for expected in read_graphs(directory / "graphs_test.jsonl"):
        graph = graphs_by_image[expected.image]
        assert set(expected.relations) <= set(graph.relations)
        assert graph.format_labels() == expected.format_labels()
        # The expected boxes are rounded to 0.1 pixels.
        boxes = [node.box for node in graph.objects]
        np.testing.assert_allclose(boxes, [node.box for node in expected.objects], atol=0.051)
