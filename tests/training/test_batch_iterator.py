import numpy as np
import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.training.batch_iterator import get_epoch_indices, make_batch_iterator


@pytest.mark.parametrize("thread_count", [0, 3])
@pytest.mark.parametrize("steps", [range(20), range(7, 20), range(20, 20)])
def test_make_batch_iterator_yields_each_step_in_order(steps, thread_count):
    assert list(make_batch_iterator(str, steps, thread_count)) == list(map(str, steps))


@pytest.mark.parametrize("thread_count", [0, 3])
def test_make_batch_iterator_propagates_input_error(thread_count):
    def build_batch(step):
        raise InputError("unreadable")

    with pytest.raises(InputError) as error:
        list(make_batch_iterator(build_batch, range(2), thread_count))
    assert str(error.value) == "unreadable"


def test_get_epoch_indices_keeps_permutations_of_release_0_1_0():
    epochs = [np.random.default_rng([5, 0, epoch]).permutation(10) for epoch in range(3)]
    assert get_epoch_indices(5, 10, range(4, 27)) == np.concatenate(epochs)[4:27].tolist()
