"""A persistent cache of language model replies, so that no request is billed twice."""

import functools
import re
import sqlite3
import threading
from pathlib import Path

from ovsgg_jax.errors import InputError

REPLY_CACHE_FILE_NAME = "replies.sqlite"
_REASONING_PATTERN = re.compile(r"<think>.*?(</think>|$)", re.DOTALL)
# Release 0.1.0 wrote the legacy table. It also stored replies that were empty because of the token limit.
_TABLE, _LEGACY_TABLE = "replies_v2", "replies_v1"


def strip_reasoning(reply: str) -> str:
    """Returns `reply` without its `<think>` blocks."""
    return _REASONING_PATTERN.sub("", reply).strip()


class ReplyCache:
    """An SQLite table from the hash of a request to its reply. It is safe across threads and processes.

    Args:
        path: The database file. It is created on first use.
        fallback_path: A second database, which need not exist. Replies found there are copied to `path`.

    Raises:
        InputError: From any method, if the database cannot be read or written.
    """

    def __init__(self, path: Path, fallback_path: Path | None = None) -> None:
        self.path, self._lock = path, threading.Lock()
        self._fallback = ReplyCache(fallback_path) if fallback_path and fallback_path.is_file() else None
        if path.exists():
            self._execute_sql("SELECT 1")  # Reports an invalid file before any slow work starts.

    def get_reply(self, cache_key: str) -> str | None:
        """Returns the reply stored under `cache_key`, or None on a cache miss."""
        if rows := self._execute_sql(f"SELECT reply FROM {_TABLE} WHERE checksum = ?", cache_key):
            return rows[0][0]
        rows = self._execute_sql(f"SELECT reply FROM {_LEGACY_TABLE} WHERE checksum = ?", cache_key)
        if rows and strip_reasoning(rows[0][0]):
            return rows[0][0]
        reply = self._fallback.get_reply(cache_key) if self._fallback else None
        if reply is not None:
            self.store_reply(cache_key, reply)
        return reply

    def store_reply(self, cache_key: str, reply: str) -> None:
        """Stores `reply` under `cache_key`, unless that key already has a reply."""
        self._execute_sql(f"INSERT OR IGNORE INTO {_TABLE} VALUES (?, ?)", cache_key, reply)

    @functools.cached_property
    def _connection(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Autocommit mode makes each insert durable even if the process is killed.
        connection = sqlite3.connect(self.path, timeout=60, isolation_level=None, check_same_thread=False)
        for table in (_TABLE, _LEGACY_TABLE):
            connection.execute(
                f"CREATE TABLE IF NOT EXISTS {table} (checksum TEXT PRIMARY KEY, reply TEXT NOT NULL)"
            )
        return connection

    def _execute_sql(self, statement: str, *parameters: str) -> list[tuple[str]]:
        try:
            with self._lock:
                return self._connection.execute(statement, parameters).fetchall()
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"cannot use {self.path} as the reply cache: {error}. Choose another file with --llm-replies"
            ) from None
