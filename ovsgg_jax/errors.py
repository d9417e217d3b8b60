"""Exception types, and how commands report errors, warnings and skipped inputs."""

import contextlib
import io
import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator

_LOGGER = logging.getLogger(__name__)
# Control characters, line separators, bidirectional overrides, and surrogates (undecodable bytes).
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """An invalid argument or input. The message states the cause and, if there is one, the remedy."""


class TerminationRequested(Exception):
    """A run received a termination signal and has saved its state."""


class SkippedInputLog:
    """Records the invalid inputs that a run skips.

    Args:
        is_deferred: If False, each distinct message is logged as a warning when it is first recorded. If
            True, nothing is logged until `log_first_messages` is called.

    Attributes:
        messages: How often each message was recorded, in order of first occurrence.
    """

    def __init__(self, *, is_deferred: bool = False) -> None:
        self.messages: Counter[str] = Counter()
        self._is_deferred = is_deferred

    @property
    def count(self) -> int:
        """The number of recorded errors, including repeated ones."""
        return self.messages.total()

    def record(self, error: InputError | str, location: str | None = None) -> None:
        """Records `error`, prefixed with `location` (such as a file name and line number) if it is set."""
        message = escape_unprintable(f"{location}: {error}" if location else str(error))
        if message not in self.messages and not self._is_deferred:
            _LOGGER.warning("Skipped %s", message)
        self.messages[message] += 1

    def log_first_messages(self, max_count: int) -> None:
        """Logs the first `max_count` distinct messages as warnings."""
        for message in list(self.messages)[:max_count]:
            _LOGGER.warning("Skipped %s", message)


def escape_unprintable(text: str) -> str:
    """Returns `text` with terminal control characters replaced by escape sequences such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@contextlib.contextmanager
def prefix_errors(location: str) -> Iterator[None]:
    """Prefixes `location`, such as a file name and line number, to an InputError from the `with` block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def run_command(command: Callable[[], int], name: str) -> int:
    """Runs a command with logging to stderr, and converts expected exceptions to exit statuses.

    Args:
        command: Runs the command and returns its exit status.
        name: The program name, which prefixes error messages.

    Returns:
        The status that `command` returns, or 2 for invalid input, 130 for SIGINT, or 143 for SIGTERM.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Class names and paths may contain characters that the terminal cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    with log_to_stderr():
        try:
            return command()
        except (InputError, OSError, UnicodeError) as error:
            message, exit_status = _format_error(error), 2
        except KeyboardInterrupt:
            message, exit_status = "interrupted", 130
        except TerminationRequested as termination:
            message, exit_status = str(termination), 143
        _LOGGER.error("%s: %s", name, message)
        return exit_status


@contextlib.contextmanager
def log_to_stderr() -> Iterator[None]:
    """Writes the package's log records of level INFO and above to stderr within the `with` block."""
    logger = logging.getLogger(__package__)
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    # Commands can be nested, and libraries add root handlers. Either would duplicate every message.
    if not any(isinstance(handler, _StderrHandler) for handler in handlers):
        logger.handlers = [*handlers, _StderrHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)


class _StderrHandler(logging.Handler):
    """Writes escaped messages to the current `sys.stderr` without corrupting progress bars."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Imported here to keep `import ovsgg_jax` fast.

        lines = self.format(record).split("\n")
        tqdm.write("\n".join(map(escape_unprintable, lines)), file=sys.stderr)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, UnicodeError):
        return f"an argument or input file is not UTF-8 text ({error})"
    return str(error)
