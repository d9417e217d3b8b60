"""A client for an OpenAI-compatible chat server at a user-supplied URL. It caches every reply on disk."""

import json
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tqdm import tqdm

from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error
from ovsgg_jax.language.reply_cache import ReplyCache, strip_reasoning
from ovsgg_jax.storage.hashing import compute_sha256

_LOGGER = logging.getLogger(__name__)

API_KEY_VARIABLE = "OVSGG_LLM_KEY"  # Reading OPENAI_API_KEY would leak that key to any configured server.
_MAX_CONSECUTIVE_FAILURES = 10
_CONFIGURATION_ERROR_STATUSES = (401, 403, 404, 405)
# Once any request has succeeded, these statuses are specific to one input. If they counted as consecutive
# failures, every rerun would abort on the same inputs.
_INPUT_ERROR_STATUSES = (400, 413, 422)
# OpenAI's reasoning models reject these two parameters, while many local servers accept only max_tokens.
_UNSUPPORTED_PARAMETER_PATTERN = re.compile(r"Unsupported (?:parameter|value): \W*(max_tokens|temperature)\b")
_MIN_REDACTED_KEY_LENGTH = 8  # A shorter key is a placeholder, and may be an ordinary word.


@dataclass(frozen=True)
class LlmConfig:
    """The settings of an `LlmClient`.

    Attributes:
        url: The base URL of the API, such as http://127.0.0.1:8000/v1.
        model: The name of the model on the server.
        replies: The path of the reply cache.
        fallback_replies: The path of a second reply cache, which is read on a cache miss.
        concurrency: The maximum number of requests in flight.
        timeout: The timeout of one attempt, in seconds.
        retries: The maximum number of retries of one request.
        max_tokens: Overrides the token limit of every request.
    """

    url: str
    model: str
    replies: Path
    fallback_replies: Path | None = None
    concurrency: int = 8
    timeout: float = 120.0
    retries: int = 5
    max_tokens: int | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A few-shot chat completion request.

    Attributes:
        system_prompt: The system message.
        examples: Pairs of a user message and the expected assistant reply.
        user_prompt: The final user message.
        max_tokens: The token limit of the reply.
        temperature: The sampling temperature.
    """

    system_prompt: str
    examples: tuple[tuple[str, str], ...]
    user_prompt: str
    max_tokens: int
    temperature: float = 0.0

    def build_body(self) -> dict[str, Any]:
        """Returns the JSON body of the request, without the model name."""
        role_texts = [("system", self.system_prompt)]
        for example_prompt, example_reply in self.examples:
            role_texts += [("user", example_prompt), ("assistant", example_reply)]
        messages = [
            {"role": role, "content": text} for role, text in (*role_texts, ("user", self.user_prompt))
        ]
        return {"messages": messages, "max_tokens": self.max_tokens, "temperature": self.temperature}


@dataclass
class RequestStats:
    """Counts of distinct requests by result.

    Attributes:
        answered_count: Requests that the server answered.
        cache_hit_count: Requests whose reply was in the cache.
        malformed_count: Answered or cached requests whose reply could not be parsed.
        failed_count: Requests that got no reply.
        last_failure: The error message of the last failed request.
    """

    answered_count: int = 0
    cache_hit_count: int = 0
    malformed_count: int = 0
    failed_count: int = 0
    last_failure: str = ""

    def __str__(self) -> str:
        return (
            f"{self.answered_count:,} answered, {self.cache_hit_count:,} reused from disk, "
            f"{self.malformed_count:,} of those malformed, {self.failed_count:,} failed"
        )


class LlmClient:
    """Sends chat requests concurrently, with retries and a persistent reply cache.

    Args:
        config: The server's URL, the model name and the client's limits.

    Raises:
        InputError: If openai is not installed, or the URL, the API key or the reply cache is invalid.
    """

    def __init__(self, config: LlmConfig) -> None:
        try:
            import openai
        except ImportError:
            raise build_missing_extra_error("language", "a language model needs openai") from None
        _validate_url(config.url)
        self.config, self.stats = config, RequestStats()
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise InputError(
                f"{API_KEY_VARIABLE} must contain only printable ASCII characters, and no spaces"
            )
        api_key = self._api_key or "none"
        # These headers would otherwise come from the environment variables of the user's OpenAI account.
        headers: dict[str, Any] = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.omit)
        self._openai_client = openai.OpenAI(
            base_url=config.url,
            api_key=api_key,
            default_headers=headers | {"Authorization": f"Bearer {api_key}"},
            timeout=config.timeout,
            max_retries=config.retries,  # The library uses exponential backoff, and honors Retry-After.
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )
        self._cache = ReplyCache(config.replies, config.fallback_replies)
        self._unsupported_parameters: set[str] = set()
        self._lock, self._consecutive_failure_count = threading.Lock(), 0

    def complete_requests[T](
        self,
        requests: Sequence[ChatRequest],
        parse_reply: Callable[[ChatRequest, str], T | None],
        description: str,
    ) -> list[T | None]:
        """Sends the requests that are not cached, and parses all replies.

        Equal requests are sent once. A rerun resends failed requests, but not those with malformed replies.

        Args:
            requests: The requests.
            parse_reply: Parses the reply to a request. It returns None if the reply is malformed.
            description: The label of the progress bar.

        Returns:
            The parsed reply of each request, or None if the request failed or its reply is malformed.

        Raises:
            InputError: After an error that would affect every request, or too many consecutive failures.
        """
        cache_keys = [self._compute_cache_key(request) for request in requests]
        requests_by_key = dict(zip(cache_keys, requests, strict=True))
        cache_misses = [item for item in requests_by_key.items() if self._cache.get_reply(item[0]) is None]
        self.stats.cache_hit_count += len(requests_by_key) - len(cache_misses)
        self._send_requests(cache_misses, description)
        results = {}
        for cache_key, request in requests_by_key.items():
            if (reply := self._cache.get_reply(cache_key)) is not None:
                results[cache_key] = parse_reply(request, strip_reasoning(reply))
                self.stats.malformed_count += results[cache_key] is None
        return [results.get(cache_key) for cache_key in cache_keys]

    def _compute_cache_key(self, request: ChatRequest) -> str:
        """Hashes `request`. `config.max_tokens` is excluded, so raising it keeps the cached replies valid."""
        key_fields = [self.config.url.rstrip("/"), self.config.model, request.build_body()]
        return compute_sha256(json.dumps(key_fields).encode())

    def _send_requests(self, keyed_requests: list[tuple[str, ChatRequest]], description: str) -> None:
        pending_requests = iter(keyed_requests)
        start_event, stop_event = threading.Event(), threading.Event()

        def run_worker() -> None:
            # The pool does not join a thread if Ctrl+C interrupts its start, so wait until all have started.
            start_event.wait()
            while not stop_event.is_set() and (item := next(pending_requests, None)):
                self._send_request(*item)
                progress_bar.update()

        progress_bar = tqdm(
            total=len(keyed_requests), desc=description, leave=False, unit="request", disable=None
        )
        with progress_bar, ThreadPoolExecutor(self.config.concurrency) as pool:
            try:
                workers = [pool.submit(run_worker) for _ in range(self.config.concurrency)]
                start_event.set()
                wait(workers, return_when=FIRST_EXCEPTION)
            except KeyboardInterrupt:
                _LOGGER.warning("Waiting for in-flight requests to finish")
                raise
            finally:
                stop_event.set()
                start_event.set()
        for worker in workers:
            worker.result()

    def _send_request(self, cache_key: str, request: ChatRequest) -> None:
        import openai

        max_tokens = self.config.max_tokens or request.max_tokens
        try:
            response_text = self._post_completion(request.build_body() | {"max_tokens": max_tokens})
        except openai.APIStatusError as error:
            status = error.status_code
            hint = f" (the key is read from {API_KEY_VARIABLE})" if status in (401, 403) else ""
            if status in _INPUT_ERROR_STATUSES and (self.stats.answered_count or self.stats.cache_hit_count):
                return self._record_failure(f"status {status}: {error.response.text}")
            is_fatal = status in _CONFIGURATION_ERROR_STATUSES or status < 400
            return self._handle_failure(f"status {status}{hint}: {error.response.text}", is_fatal)
        except openai.APITimeoutError:
            return self._handle_failure(f"no reply in {self.config.timeout:g} s")
        except openai.APIConnectionError as error:
            return self._handle_failure(
                f"no connection: {error.__cause__}", is_fatal=not self.stats.answered_count
            )
        if (completion := _parse_completion(response_text)) is None:
            return self._handle_failure(f"not a chat completion: {response_text}")
        if completion.finish_reason == "length" and not strip_reasoning(completion.content):
            return self._handle_failure(
                f"the model reached the limit of {max_tokens:,} tokens before it began its answer. Raise "
                "--llm-max-tokens; a reasoning model can need thousands",
                is_fatal=True,
            )
        self._cache.store_reply(cache_key, self._redact_api_key(completion.content))
        with self._lock:
            self.stats.answered_count += 1
            self._consecutive_failure_count = 0
        return None

    def _post_completion(self, body: dict[str, Any]) -> str:
        """Returns the response text. Once the server rejects a parameter, it is renamed or omitted."""
        import openai

        while True:
            parameters = {
                key: value for key, value in body.items() if key not in self._unsupported_parameters
            }
            if "max_tokens" not in parameters:
                parameters["max_completion_tokens"] = body["max_tokens"]
            try:
                completions = self._openai_client.chat.completions.with_raw_response
                return completions.create(model=self.config.model, **parameters).text
            except openai.BadRequestError as error:
                match = _UNSUPPORTED_PARAMETER_PATTERN.search(error.response.text)
                if match is None or match[1] not in parameters:
                    raise
                self._unsupported_parameters.add(match[1])

    def _handle_failure(self, message: str, is_fatal: bool = False) -> None:
        """Records a failure, and raises InputError if it `is_fatal` or too many failures are consecutive."""
        self._record_failure(message)
        with self._lock:
            self._consecutive_failure_count += 1
            if is_fatal or self._consecutive_failure_count >= _MAX_CONSECUTIVE_FAILURES:
                raise InputError(
                    f"{self.config.url}: {self.stats.last_failure}\n"
                    "Replies received so far are cached; rerun the command to resume"
                )

    def _record_failure(self, message: str) -> None:
        with self._lock:
            self.stats.failed_count += 1
            self.stats.last_failure = " ".join(self._redact_api_key(message).split())[:300]

    def _redact_api_key(self, text: str) -> str:
        """Removes the API key from `text`, since servers quote it in their error messages."""
        if len(self._api_key) < _MIN_REDACTED_KEY_LENGTH:
            return text
        return text.replace(self._api_key, "[key]")


def _validate_url(url: str) -> None:
    """Raises InputError unless `url` is a plain HTTP URL. The message omits it, as it may contain a key."""
    try:
        components = urlsplit(url)
        is_valid = components.scheme in ("http", "https") and components.hostname and components.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or re.search(r"[@?#\s]", url):
        raise InputError(
            "--llm-url must have the form http://127.0.0.1:8000/v1, with no password or query. "
            f"Set the API key in {API_KEY_VARIABLE}"
        )


class _Completion(NamedTuple):
    content: str  # Empty if the model declined to answer.
    finish_reason: str | None


def _parse_completion(body: str) -> _Completion | None:
    try:
        choice = json.loads(body)["choices"][0]
        content = choice["message"].get("content") or ""
        # JSON can contain an unpaired surrogate, which UTF-8 cannot encode.
        return _Completion(content.encode(errors="replace").decode(), choice.get("finish_reason"))
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
