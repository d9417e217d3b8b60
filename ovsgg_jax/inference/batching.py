"""Runs a stream of items in batches of equal shapes, and returns the results in order."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.errors import InputError
from ovsgg_jax.ops.devices import copy_rows_to_host, shard_batch

# A window is this many batches of consecutive items. They are preprocessed together, so that images of one
# shape can share a batch.
_WINDOW_BATCH_COUNT = 8
# On a GPU, a program with a data-dependent loop blocks the calling thread until it has run, so several
# threads are needed to keep the device busy. Their number also limits the concurrent compilations, each of
# which uses several cores.
_DISPATCH_THREAD_COUNT = 4


def get_array_shapes(tree: Any) -> Hashable:
    """Returns the shapes of the arrays in `tree`. Other leaves, such as PIL images, are ignored."""
    return tuple(leaf.shape for leaf in jax.tree.leaves(tree) if hasattr(leaf, "shape"))


def stack_and_shard(examples: Sequence[Any]) -> Any:
    """Stacks `examples`, which are pytrees of arrays, and shards the batch over the local devices."""
    return shard_batch(stack_trees(examples))


def map_batched[Item, Example, Result](
    items: Iterable[Item],
    preprocess: Callable[[Item], Example],
    run_batch: Callable[[list[Example]], Any],
    postprocess: Callable[[Example, Any], Result],
    batch_size: int,
    get_batch_key: Callable[[Example], Hashable] = get_array_shapes,
    dispatch_in_order: bool = False,
) -> Iterator[Result | InputError]:
    """Maps `items` through a device function in batches, overlapping host and device work.

    Args:
        items: The inputs. They are consumed lazily.
        preprocess: Maps an item to an example. It runs in a thread pool, ahead of `run_batch` by one window
            of up to `_WINDOW_BATCH_COUNT` batches.
        run_batch: Dispatches exactly `batch_size` examples, and returns a pytree of arrays with a batch
            axis. A partial batch is padded by repeating examples, so that each batch key compiles once.
            It must be thread-safe: on one device, batches are dispatched, and so compiled, in parallel.
        postprocess: Maps an example and its row of that pytree, as NumPy arrays, to the result.
        batch_size: The number of examples in a batch.
        get_batch_key: Only examples with equal keys share a batch.
        dispatch_in_order: Whether to call `run_batch` from one thread, in a deterministic order.

    Yields:
        In the order of `items`, each result or the InputError that `preprocess` raised.
    """
    window_size = 1 if batch_size == 1 else _WINDOW_BATCH_COUNT * batch_size
    items = iter(items)

    def try_preprocess(item: Item) -> Example | InputError:
        try:
            return preprocess(item)
        except InputError as error:
            return error

    def dispatch_batch(examples: Iterable[Example]) -> Callable[[int], Any]:
        return copy_rows_to_host(run_batch(list(itertools.islice(itertools.cycle(examples), batch_size))))

    # Programs that span several devices can deadlock if threads launch them in different orders.
    uses_dispatch_threads = batch_size > 1 and jax.local_device_count() == 1 and not dispatch_in_order
    pool, dispatch_pool = ThreadPoolExecutor(), ThreadPoolExecutor(_DISPATCH_THREAD_COUNT)
    with contextlib.ExitStack() as stack:
        for executor in (pool, dispatch_pool):  # After an error or an interrupt, no queued work starts.
            stack.callback(executor.shutdown, cancel_futures=True)

        def submit_window() -> list[Future[Example | InputError]]:
            return [pool.submit(try_preprocess, item) for item in itertools.islice(items, window_size)]

        def start_batch(examples: Iterable[Example]) -> Callable[[int], Any]:
            """Dispatches `examples`, and returns a function that waits for the row at an index."""
            if not uses_dispatch_threads:
                return dispatch_batch(examples)
            future = dispatch_pool.submit(dispatch_batch, examples)
            return lambda row_index: future.result()(row_index)

        def dispatch_window(examples: list[Example | InputError]) -> Iterator[Result | InputError]:
            """Dispatches `examples` at once. Each of the lazy results waits only for its own batch."""
            rows: dict[int, Callable[[], Any]] = {}
            for batch in _group_batches(examples, get_batch_key, batch_size):
                get_row = start_batch(batch.values())
                for row_index, index in enumerate(batch):
                    rows[index] = functools.partial(get_row, row_index)
            return (
                example if isinstance(example, InputError) else postprocess(example, rows[index]())
                for index, example in enumerate(examples)
            )

        futures = submit_window()
        results: Iterable[Result | InputError] = ()
        while futures:
            examples = [future.result() for future in futures]
            futures = submit_window()
            next_results = dispatch_window(examples)
            yield from results
            results = next_results
        yield from results


def map_prefetched[Item, Result](
    items: Iterable[Item], load: Callable[[Item], Result]
) -> Iterator[Result | InputError]:
    """Yields `load(item)` or its InputError for each of `items`, loading ahead in a background thread."""
    return map_batched(items, load, lambda _: None, lambda result, _: result, 1, lambda _: None)


def _group_batches[Example](
    examples: Sequence[Example | InputError], get_batch_key: Callable[[Example], Hashable], batch_size: int
) -> Iterator[dict[int, Example]]:
    """Yields batches of up to `batch_size` of `examples`, by index. Errors are skipped.

    It alternates between the batch keys, so that threads compile their programs in parallel.
    """
    groups: defaultdict[Hashable, list[tuple[int, Example]]] = defaultdict(list)
    for index, example in enumerate(examples):
        if not isinstance(example, InputError):
            groups[get_batch_key(example)].append((index, example))
    batches_by_key = [itertools.batched(group, batch_size) for group in groups.values()]
    for batches in itertools.zip_longest(*batches_by_key):
        yield from map(dict, filter(None, batches))
