"""Downloads from the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from ovsgg_jax.errors import InputError

_ACCESS_REMEDY = "Check the repository's name, and that HF_TOKEN contains a token that can read it"
_REMEDIES = {
    401: _ACCESS_REMEDY,
    403: _ACCESS_REMEDY,
    404: "Check the repository's name and its files",
    429: "That is its rate limit: retry later, or raise the limit by setting HF_TOKEN to your token",
}


def download_hub_file(
    repository: str, file: str, manual_steps: str, fallback_files: Sequence[str] = ()
) -> Path:
    """Returns the file's path in the hub's local cache, and downloads it only if it is not there.

    Args:
        repository: The repository name, as "owner/name".
        file: The file's name in the repository.
        manual_steps: Instructions for a manual download, which follow "and download " in the error message.
        fallback_files: Alternatives to `file`, in order of preference. They are used if the repository has no
            `file`, or if the hub is unreachable and one of them is cached.

    Raises:
        InputError: If the file is not cached and the download fails.
    """
    import huggingface_hub  # Slow to import, and most runs never need it.

    # Without a network the client logs a warning for each retry, which would obscure the error message.
    verbosity = huggingface_hub.logging.get_verbosity()
    if verbosity == huggingface_hub.logging.WARNING:
        huggingface_hub.logging.set_verbosity_error()
    try:
        return _find_cached_file(repository, [file]) or Path(
            huggingface_hub.hf_hub_download(repository, file)
        )
    except Exception as error:  # huggingface_hub does not wrap all exceptions of its HTTP client.
        if fallback_files and isinstance(error, huggingface_hub.errors.RemoteEntryNotFoundError):
            return download_hub_file(repository, fallback_files[0], manual_steps, fallback_files[1:])
        if cached_path := _find_cached_file(repository, fallback_files):
            return cached_path
        cause, remedy = _diagnose_error(error)
        raise InputError(
            f"cannot download {file} ({cause}). {remedy}, or open "
            f"https://huggingface.co/{repository} on another machine and download {manual_steps}"
        ) from error
    finally:
        huggingface_hub.logging.set_verbosity(verbosity)


def _find_cached_file(repository: str, files: Sequence[str]) -> Path | None:
    import huggingface_hub

    paths = (huggingface_hub.try_to_load_from_cache(repository, file) for file in files)
    return next((Path(path) for path in paths if isinstance(path, str)), None)


def _diagnose_error(error: BaseException) -> tuple[str, str]:
    """Returns the cause and the remedy. The hub's client wraps most causes in a LocalEntryNotFoundError."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    for cause in (error, error.__cause__):
        if isinstance(cause, OfflineModeIsEnabled):
            return "it is not cached, and HF_HUB_OFFLINE is set", "Run this once without HF_HUB_OFFLINE"
        if isinstance(cause, HfHubHTTPError):
            status = cause.response.status_code
            return f"the hub responded with status {status}", _REMEDIES.get(status, "Try again later")
    return type(error).__name__, "Check the connection"
