"""Ordering, padding and prefetching of `map_batched`."""

import threading

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ovsgg_jax import InputError
from ovsgg_jax.inference.batching import map_batched, map_prefetched


@given(st.lists(st.integers(0, 2), max_size=60), st.integers(1, 3))
def test_map_batched_preserves_order_and_pads_batches_of_one_shape(lengths, batch_size):
    def preprocess(index):
        if lengths[index] == 0:
            raise InputError(f"error {index}")
        return index, np.full(lengths[index], index)

    def run_batch(examples):
        assert len(examples) == batch_size
        return np.stack([array for _, array in examples])  # It fails unless the shapes are equal.

    def postprocess(example, row):
        assert row[0] == example[0]
        return f"result {row[0]}"

    results = map_batched(range(len(lengths)), preprocess, run_batch, postprocess, batch_size)
    expected = [f"{'result' if length else 'error'} {index}" for index, length in enumerate(lengths)]
    assert list(map(str, results)) == expected


def test_map_batched_preprocesses_next_item_while_dispatch_blocks():
    events = [threading.Event() for _ in range(3)]

    def preprocess(index):
        events[index].set()
        return index

    def wait_for_next_item(indices):
        return np.array([events[min(indices[0] + 1, 2)].wait(timeout=30)])

    assert list(map_batched(range(3), preprocess, wait_for_next_item, lambda _, row: row, 1)) == [True] * 3


def test_map_batched_dispatches_different_shapes_in_parallel(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    events = {length: threading.Event() for length in (1, 2)}

    def run_batch(examples):
        length = len(examples[0])
        events[length].set()
        assert events[3 - length].wait(timeout=30)  # as if each shape's compilation blocked its batches
        return np.stack(examples)

    lengths = [1] * 12 + [2] * 4
    assert list(map_batched(lengths, np.ones, run_batch, lambda _, row: len(row), batch_size=2)) == lengths


def test_map_batched_yields_first_result_while_later_batch_runs(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    has_first_result = threading.Event()

    def run_batch(indices):
        return np.full(2, indices[0] == 0 or has_first_result.wait(timeout=30))

    results = map_batched(range(4), int, run_batch, lambda _, row: row, batch_size=2)
    assert next(results)
    has_first_result.set()
    assert list(results) == [True] * 3


def test_map_batched_dispatches_to_several_devices_from_calling_thread(monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: 2)

    def run_batch(examples):
        return np.full(len(examples), threading.current_thread() is threading.main_thread())

    assert list(map_batched([1, 2] * 4, np.ones, run_batch, lambda _, row: row, batch_size=2)) == [True] * 8


def test_map_prefetched_yields_results_and_errors_in_order():
    def load(name):
        if name == "missing":
            raise InputError("no such file")
        return name.upper()

    assert list(map(str, map_prefetched(["a", "missing", "b"], load))) == ["A", "no such file", "B"]
