"""Tests that novel (held-out) VG150 classes do not leak into training batches or validation.

The class split `ovdr` has novel objects and predicates, and `closed` has none. `protocol=published`
reproduces the training of the OvSGTR paper, which does leak them. No model is compiled.
"""

from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest

from ovsgg_jax.graphs import BASE_CLASSES_BY_NOVEL_OBJECT
from ovsgg_jax.main import main
from ovsgg_jax.methods.ovsgtr.recipe import OvSGTRRecipe
from ovsgg_jax.models.inputs import PADDING
from ovsgg_jax.training import recipe, trainer
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel, load_bert_tokenizer


@dataclass
class TrainerInputs:
    """The classes and annotations that were passed to the text prompt, the train step and validation."""

    objects: tuple = ()
    predicates: tuple = ()
    boxes: set = field(default_factory=set)  # (class, x coordinate of the center at a width of 1024)
    triplets: set = field(default_factory=set)
    validation_graphs: tuple = ()
    validation_names: tuple = ()

    def add_batch(self, batch):
        targets = batch.targets
        for class_indices, boxes, count, edges in zip(
            targets.class_indices, targets.boxes, targets.box_count, batch.edges, strict=True
        ):
            names = [self.objects[index] for index in class_indices[:count]]
            self.boxes |= {(name, round(boxes[index, 0] * 1024)) for index, name in enumerate(names)}
            for subject, object_ in np.argwhere(edges != PADDING):
                self.triplets.add((names[subject], self.predicates[edges[subject, object_]], names[object_]))


@pytest.fixture
def record_training(run_cli, write_vg150, monkeypatch):
    """A function that runs the trainer without a model, with config overrides, and returns its inputs."""
    run_cli("prepare", "vg150", write_vg150(), "--out", "data/vg150", "--validation-images", 1)
    inputs = TrainerInputs()

    def initialize_params(self, initial_weights):
        metadata = {"tokenizer": load_bert_tokenizer().to_str(), "objects": [], "predicates": []}
        # Checkpoint keys for the predicate lists of the student and the teacher in knowledge distillation.
        metadata |= {"repertoire": [], "taught": []}
        return {"weight": np.zeros(1, np.float32)}, StaticState({"frozen": {"swin": np.zeros(1)}}, metadata)

    def record_prompt(self, objects, predicates, *_):
        inputs.objects, inputs.predicates = objects, predicates

    def record_batches(task, *_):
        for batch in task.make_batches(0):
            inputs.add_batch(batch)
        task.validate(None)

    def record_validation(model, graphs, vocabulary, *_):
        inputs.validation_graphs, inputs.validation_names = graphs, sum(vocabulary, ())

    # Batches are sampled many steps ahead, which is slow with only two images.
    monkeypatch.setattr("ovsgg_jax.methods.ovsgtr.data.batches._STEPS_PER_WINDOW", 4)
    monkeypatch.setattr(OvSGTRRecipe, "prepare_pretraining", mock.Mock(return_value=None))
    monkeypatch.setattr(OvSGTRRecipe, "load_initial_weights", mock.Mock())
    monkeypatch.setattr(OvSGTRRecipe, "initialize_params", initialize_params)
    monkeypatch.setattr(OvSGTRModel, "build_prompt", record_prompt)
    monkeypatch.setattr(trainer, "run_training_loop", record_batches)
    monkeypatch.setattr(recipe, "evaluate_model", record_validation)

    def run_trainer(*overrides):
        overrides = ("data.train=data/vg150", "data.test=", "steps=4", "batch_size=4", *overrides)
        assert main(["--config=closed:tiny", *(f"--config.{override}" for override in overrides)]) == 0
        return inputs

    return run_trainer


@pytest.mark.parametrize(
    "overrides", [["data.split=ovdr"], ["data.novel_objects=MAN", "data.novel_predicates=On"]]
)
def test_training_excludes_novel_classes_from_batches_and_validation(record_training, overrides):
    inputs = record_training(*overrides)
    # The novel box, "man", has its center at 200.
    assert inputs.boxes == {
        ("boat", 100),
        ("bird", 120),
        ("boat", 300),
        ("boat", 301),
        ("bird", 400),
        ("bag", 887),
    }
    assert inputs.triplets == {("bird", "near", "boat"), ("bag", "above", "bird")}
    assert not {"man", "on"} & {*inputs.objects, *inputs.predicates, *inputs.validation_names}
    (graph,) = inputs.validation_graphs
    assert [node.name for node in graph.objects] == ["boat", "boat", "bird", "bag"]
    assert [edge.predicate for edge in graph.relations] == ["near", "near", "above"]


def test_training_includes_all_classes_in_closed_split(record_training):
    inputs = record_training()
    assert ("man", 200) in inputs.boxes and ("bird", "on", "boat") in inputs.triplets


def test_published_protocol_leaks_novel_boxes_and_validation_classes(record_training):
    names = ",".join(["man", "boat", "bird", "bag", *BASE_CLASSES_BY_NOVEL_OBJECT["man"]])
    inputs = record_training("data.split=ovdr", "protocol=published", f"data.objects={names}")
    (base_name,) = (name for name, center in inputs.boxes if center == 200)
    assert base_name in BASE_CLASSES_BY_NOVEL_OBJECT["man"]
    assert ("boat", 301) not in inputs.boxes  # merged with its duplicate
    # The relation of the bag is dropped, because its box overlaps no other.
    assert inputs.triplets == {("bird", "near", "boat"), (base_name, "near", "boat")}
    (graph,) = inputs.validation_graphs
    assert graph.objects[0].name == "man" and graph.relations[1].predicate == "on"
    assert {"man", "on"} <= set(inputs.validation_names)
