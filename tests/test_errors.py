import logging

import pytest

from ovsgg_jax.errors import InputError, SkippedInputLog, TerminationRequested, log_to_stderr, run_command


@pytest.mark.parametrize(
    ("exception", "expected_status", "expected_message"),
    [
        (InputError("first\n\x1b[2Jsecond"), 2, "first\n\\x1b[2Jsecond"),
        (FileNotFoundError(2, "No such file", "a.jpg"), 2, "a.jpg: No such file"),
        (UnicodeError("byte 0xe9"), 2, "an argument or input file is not UTF-8 text (byte 0xe9)"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (TerminationRequested("saved step 3"), 143, "saved step 3"),
    ],
)
def test_run_command_converts_exception_to_status(exception, expected_status, expected_message, capsys):
    def raise_exception():
        raise exception

    assert run_command(raise_exception, "program") == expected_status
    assert capsys.readouterr() == ("", f"program: {expected_message}\n")


def test_run_command_logs_once_when_nested_and_restores_logger(capsys):
    def log_message():
        logging.getLogger("ovsgg_jax.module").info("message")
        return 0

    logger = logging.getLogger("ovsgg_jax")
    expected_state = list(logger.handlers), logger.level, logger.propagate
    assert run_command(lambda: run_command(log_message, "inner"), "outer") == 0
    assert capsys.readouterr() == ("", "message\n")
    assert (logger.handlers, logger.level, logger.propagate) == expected_state


def test_skipped_input_log_counts_repeats_and_logs_them_once(capsys):
    log = SkippedInputLog()
    with log_to_stderr():
        for location in ("line 1", "line 1", None):
            log.record(InputError("a\nb"), location)
    assert log.count == 3
    assert capsys.readouterr().err == "Skipped line 1: a\\nb\nSkipped a\\nb\n"


def test_skipped_input_log_defers_logging(capsys):
    log = SkippedInputLog(is_deferred=True)
    with log_to_stderr():
        for message in "abc":
            log.record(message)
        log.log_first_messages(2)
    assert capsys.readouterr().err == "Skipped a\nSkipped b\n"
