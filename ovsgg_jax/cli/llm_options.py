"""The language model options that `ovsgg captions` and `ovsgg augment` share."""

import argparse
import math
from pathlib import Path

from ovsgg_jax.errors import InputError
from ovsgg_jax.language.llm_client import API_KEY_VARIABLE, LlmClient, LlmConfig
from ovsgg_jax.language.reply_cache import REPLY_CACHE_FILE_NAME

# Each of these fields of `LlmConfig` is set by the option --llm-FIELD.
_CONFIG_FIELDS = ("model", "concurrency", "timeout", "retries", "max_tokens", "replies")
_MAX_CONCURRENCY = 512


def add_llm_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the --llm-* options to `parser`."""
    group = parser.add_argument_group(
        "language model",
        f"Any OpenAI-compatible server. The API key, if any, is read from {API_KEY_VARIABLE}.",
    )
    group.add_argument(
        "--llm-url",
        metavar="URL",
        help="base URL of the server, such as http://127.0.0.1:8000/v1 (default: no language model is used)",
    )
    group.add_argument("--llm-model", metavar="NAME", help="name of the model on that server")
    group.add_argument(
        "--llm-concurrency",
        type=int,
        metavar="N",
        help=f"maximum number of concurrent requests (default: {LlmConfig.concurrency})",
    )
    group.add_argument(
        "--llm-timeout",
        type=float,
        metavar="SECONDS",
        help=f"timeout of each attempt (default: {LlmConfig.timeout:g})",
    )
    group.add_argument(
        "--llm-retries",
        type=int,
        metavar="N",
        help=f"maximum number of retries per request (default: {LlmConfig.retries})",
    )
    group.add_argument(
        "--llm-max-tokens",
        type=int,
        metavar="N",
        help="token limit of a reply, including any reasoning (default: 80 to 160, depending on the request)",
    )
    group.add_argument(
        "--llm-replies",
        type=Path,
        metavar="FILE",
        help=f"file that caches all replies (default: {REPLY_CACHE_FILE_NAME} in the parent of --out)",
    )


def build_llm_client(arguments: argparse.Namespace) -> LlmClient | None:
    """Returns the client that `arguments` configure, or None without --llm-url.

    Raises:
        InputError: If an --llm-* option is invalid, or an option that it requires is missing.
    """
    from ovsgg_jax.storage.cache import get_cache_directory

    values = {field: getattr(arguments, f"llm_{field}") for field in _CONFIG_FIELDS}
    fields = {field: value for field, value in values.items() if value is not None}
    if arguments.llm_url is None:
        if fields:
            option = f"--llm-{next(iter(fields))}".replace("_", "-")
            raise InputError(f"{option} needs --llm-url, the URL of the server")
        return None
    if not arguments.llm_model:
        raise InputError("--llm-url needs --llm-model, the name of the model on that server")
    if arguments.llm_replies is None:
        # Runs with different --out in one parent directory share the replies.
        fields["replies"] = Path(arguments.out).expanduser().resolve().parent / REPLY_CACHE_FILE_NAME
        fields["fallback_replies"] = get_cache_directory() / REPLY_CACHE_FILE_NAME  # used by release 0.1.0
    config = LlmConfig(arguments.llm_url, **fields)
    _validate_config(config)
    return LlmClient(config)


def _validate_config(config: LlmConfig) -> None:
    if not 1 <= config.concurrency <= _MAX_CONCURRENCY:
        raise InputError(f"--llm-concurrency must be from 1 to {_MAX_CONCURRENCY}, not {config.concurrency}")
    if not 0 < config.timeout < math.inf:
        raise InputError(f"--llm-timeout must be a finite number above 0, not {config.timeout:g}")
    if config.retries < 0:
        raise InputError(f"--llm-retries must be at least 0, not {config.retries}")
    if config.max_tokens is not None and config.max_tokens < 1:
        raise InputError(f"--llm-max-tokens must be at least 1, not {config.max_tokens}")
