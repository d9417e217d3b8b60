"""Reports the progress of feature extraction."""

from collections.abc import Iterator

from tqdm import tqdm


def report_feature_progress[Item](items: Iterator[Item], total: int) -> Iterator[Item]:
    """Yields `total` `items`, with a progress bar on a terminal, and otherwise up to five printed lines."""
    with tqdm(items, "features", total, unit="image", disable=None) as progress:
        for done_count, item in enumerate(progress, start=1):
            yield item
            if progress.disable and done_count % max(total // 5, 50) == 0:
                print(f"features {done_count}/{total}", flush=True)
