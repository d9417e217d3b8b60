"""Groups records by image in a temporary database, so that memory does not grow with their number."""

import itertools
import pickle
import sqlite3
from collections.abc import Iterable

from ovsgg_jax.errors import InputError


class RecordGroups[Record]:
    """Lists of picklable records, by key. The keys 7 and "7" are different."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")
        self._connection.execute("CREATE TABLE records (key TEXT, content BLOB)")
        self._connection.execute("CREATE INDEX by_key ON records (key)")

    def __del__(self) -> None:
        self._connection.close()

    def add_records(self, keyed_records: Iterable[tuple[int | str, Record]]) -> None:
        """Appends each record of the (key, record) pairs `keyed_records` to the group of its key.

        Raises:
            InputError: If the temporary directory is full.
        """
        # Consecutive records often have the same key, and are then stored in one row.
        rows = (
            (repr(key), pickle.dumps([record for _, record in group]))
            for key, group in itertools.groupby(keyed_records, lambda pair: pair[0])
        )
        try:
            self._connection.executemany("INSERT INTO records VALUES (?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise InputError(
                f"cannot write a temporary file ({error}); set TMPDIR to a larger disk"
            ) from None

    def get_records(self, key: int | str) -> list[Record]:
        """Returns the records of `key` in the order in which they were added."""
        rows = self._connection.execute(
            "SELECT content FROM records WHERE key = ? ORDER BY rowid", [repr(key)]
        )
        return [record for (content,) in rows for record in pickle.loads(content)]
