"""Tests `LlmClient` against a fake server: concurrency, caching, retries, errors and API key handling."""

import contextlib
import json
import logging
import signal
import socket
import sqlite3
import sys
import threading
from collections import Counter

import pytest

from ovsgg_jax.errors import InputError
from ovsgg_jax.language.llm_client import ChatRequest, LlmClient, LlmConfig, RequestStats
from ovsgg_jax.language.triplet_extraction import extract_triplets
from tests.language.chat_server import RawResponse, run_chat_server

API_KEY = "sk-test-0123456789"
IMMEDIATE_RETRY_HEADERS = {"retry-after-ms": "1"}


def reply_in_uppercase(messages):
    return messages[-1]["content"].upper()


@pytest.fixture
def create_client(tmp_path):
    def create_client(url, model="small", **settings):
        return LlmClient(LlmConfig(url, model, replies=tmp_path / "replies.sqlite", **settings))

    return create_client


def complete_prompts(client, prompts):
    requests = [ChatRequest("Convert to uppercase.", (("a", "A"),), prompt, 8) for prompt in prompts]
    return client.complete_requests(requests, lambda _, reply: reply or None, "test")


def test_client_sends_concurrently_and_preserves_order(create_client):
    barrier = threading.Barrier(4, timeout=30)

    def build_reply(messages):
        barrier.wait()
        return reply_in_uppercase(messages)

    with run_chat_server(build_reply) as server:
        assert complete_prompts(create_client(server.url, concurrency=4), "abcdefgh") == list("ABCDEFGH")
    request = server.received_requests[0]
    assert (request["path"], request["model"], request["max_tokens"]) == ("/v1/chat/completions", "small", 8)
    assert [message["role"] for message in request["messages"]] == ["system", "user", "assistant", "user"]


def test_client_caches_replies_per_model(create_client):
    with run_chat_server(reply_in_uppercase) as server:
        assert complete_prompts(create_client(server.url), "aab") == list("AAB")
        assert complete_prompts(client := create_client(server.url + "/"), "abc") == list("ABC")
        assert sorted(server.received_prompts) == list("abc")
        assert client.stats == RequestStats(answered_count=1, cache_hit_count=2)
        complete_prompts(create_client(server.url, model="large"), "a")
        assert len(server.received_requests) == 4


@pytest.mark.parametrize("status", [429, 500, 503])
def test_client_retries_transient_http_errors(create_client, status):
    def build_reply(messages):
        return (
            reply_in_uppercase(messages)
            if server.received_prompts.count(messages[-1]["content"]) > 2
            else RawResponse(status, "", IMMEDIATE_RETRY_HEADERS)
        )

    with run_chat_server(build_reply) as server:
        assert complete_prompts(client := create_client(server.url, retries=2), "abc") == list("ABC")
    assert Counter(server.received_prompts) == dict.fromkeys("abc", 3)
    assert client.stats == RequestStats(answered_count=3)


def test_client_retries_timeout_and_resends_it_in_next_run(create_client):
    def build_reply(messages):
        if messages[-1]["content"] == "b" and server.received_prompts.count("b") <= 2:
            server.shutdown_event.wait()
        return reply_in_uppercase(messages)

    with run_chat_server(build_reply) as server:
        client = create_client(server.url, timeout=1, retries=1)
        assert complete_prompts(client, "abc") == ["A", None, "C"]
        assert client.stats == RequestStats(answered_count=2, failed_count=1, last_failure="no reply in 1 s")
        assert complete_prompts(create_client(server.url), "abc") == list("ABC")
    assert Counter(server.received_prompts) == {"a": 1, "b": 3, "c": 1}


@pytest.mark.parametrize(
    "body",
    ["<html>Sign in</html>", "", "[]", '{"choices": []}', '{"choices": [{"message": {"content": 7}}]}'],
)
def test_client_does_not_cache_invalid_response(create_client, body):
    with run_chat_server(lambda _: RawResponse(200, body)) as server:
        assert complete_prompts(client := create_client(server.url), "a") == [None]
        assert client.stats.failed_count == 1 and "not a chat completion" in client.stats.last_failure
        server.generate_response = reply_in_uppercase
        assert complete_prompts(create_client(server.url), "a") == ["A"]


def test_client_counts_and_caches_malformed_replies(create_client):
    replies = {"a": None, "b": "<think>Well, (cat, on, mat)", "c": "Sorry.", "d": "\ud83d (cat, on, mat)"}
    with run_chat_server(lambda messages: replies[messages[-1]["content"]]) as server:
        for expected_stats in (
            RequestStats(answered_count=4, malformed_count=3),
            RequestStats(cache_hit_count=4, malformed_count=3),
        ):
            client = create_client(server.url)
            assert extract_triplets(client, "abcd") == [None, None, None, [("cat", "on", "mat")]]
            assert client.stats == expected_stats


@pytest.mark.parametrize(("status", "expected_request_count"), [(401, 1), (404, 1), (400, 10), (429, 10)])
def test_client_aborts_when_server_rejects_every_request(create_client, status, expected_request_count):
    with (
        run_chat_server(lambda _: RawResponse(status, "request rejected")) as server,
        pytest.raises(InputError, match=f"status {status}.*request rejected"),
    ):
        complete_prompts(create_client(server.url, concurrency=1, retries=0), map(str, range(100)))
    assert len(server.received_requests) == expected_request_count


def test_client_continues_after_input_specific_errors(create_client):
    with run_chat_server(reply_in_uppercase) as server:
        complete_prompts(create_client(server.url), "a")
        server.generate_response = lambda _: RawResponse(400, "filtered")
        assert complete_prompts(client := create_client(server.url), "abcdefghijklm") == ["A", *[None] * 12]
    assert client.stats == RequestStats(
        cache_hit_count=1, failed_count=12, last_failure="status 400: filtered"
    )


def test_client_caches_in_flight_reply_and_stops_on_interrupt(create_client):
    def build_reply(messages):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        server.shutdown_event.wait(1)
        return reply_in_uppercase(messages)

    with run_chat_server(build_reply) as server:
        with pytest.raises(KeyboardInterrupt):
            complete_prompts(create_client(server.url, concurrency=1), "abc")
        server.generate_response = reply_in_uppercase
        assert complete_prompts(create_client(server.url, concurrency=1), "abc") == list("ABC")
    assert server.received_prompts == list("abc")


def test_client_reports_connection_error_with_url(create_client):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused_socket.getsockname()[1]}/v1"
        with pytest.raises(InputError, match=f"{url}: no connection"):
            complete_prompts(create_client(url, retries=0), "a")


def test_client_ignores_redirects_and_openai_environment(create_client, monkeypatch):
    monkeypatch.delenv("OVSGG_LLM_KEY", raising=False)
    with run_chat_server(reply_in_uppercase) as other_server:
        monkeypatch.setenv("OPENAI_BASE_URL", other_server.url)
        for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
            monkeypatch.setenv(f"OPENAI_{name}", API_KEY)
        redirect = RawResponse(307, "", {"Location": f"{other_server.url}/chat/completions"})
        with run_chat_server(lambda _: redirect) as server, pytest.raises(InputError, match="status 307"):
            complete_prompts(create_client(server.url), "a")
    assert not other_server.received_requests
    assert API_KEY not in str(server.received_requests[0]["headers"])


def test_client_sends_api_key_but_never_logs_or_stores_it(
    create_client, monkeypatch, tmp_path, capfd, caplog
):
    monkeypatch.setenv("OVSGG_LLM_KEY", API_KEY)
    caplog.set_level(logging.DEBUG)
    replies = {
        "a": f"Received key {API_KEY}",
        "b": RawResponse(401, json.dumps({"error": f"Wrong key {API_KEY}"})),
    }
    with (
        run_chat_server(lambda messages: replies[messages[-1]["content"]]) as server,
        pytest.raises(InputError, match=r"OVSGG_LLM_KEY.*Wrong key \[key\]") as error_info,
    ):
        complete_prompts(create_client(server.url, concurrency=1), "ab")
    assert server.received_requests[0]["headers"]["Authorization"] == f"Bearer {API_KEY}"
    cache_bytes = b"".join(file.read_bytes() for file in tmp_path.iterdir())
    assert b"Received key" in cache_bytes and API_KEY.encode() not in cache_bytes
    assert API_KEY not in str(error_info.value) + caplog.text + "".join(capfd.readouterr())


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:1/v1",
        "http://",
        "http://127.0.0.1:x",
        f"http://a:{API_KEY}@127.0.0.1:1",
        f"http://127.0.0.1:1?{API_KEY}",
    ],
)
def test_client_rejects_invalid_url_without_quoting_it(create_client, url):
    with pytest.raises(InputError, match="--llm-url must have the form") as error_info:
        create_client(url)
    assert API_KEY not in str(error_info.value)


def test_reply_cache_rejects_non_database_file(create_client, tmp_path):
    (file := tmp_path / "replies.sqlite").write_text("My notes, in a text file longer than an SQLite header.")
    with run_chat_server(reply_in_uppercase) as server, pytest.raises(InputError, match="as the reply cache"):
        create_client(server.url)
    assert file.read_text().startswith("My notes")


def test_client_reports_missing_openai_package(create_client, monkeypatch):
    monkeypatch.setitem(sys.modules, "openai", None)
    with (
        run_chat_server(reply_in_uppercase) as server,
        pytest.raises(InputError, match=r"pip install .*openai"),
    ):
        create_client(server.url)


def test_reply_cache_ignores_empty_legacy_replies(create_client, tmp_path):
    with run_chat_server(reply_in_uppercase) as server:
        complete_prompts(create_client(server.url), "abc")
        with contextlib.closing(sqlite3.connect(tmp_path / "replies.sqlite")) as database:
            database.executescript("""
                INSERT INTO replies_v1 SELECT * FROM replies_v2;
                DROP TABLE replies_v2;
                UPDATE replies_v1 SET reply = '' WHERE reply = 'B';
                UPDATE replies_v1 SET reply = '<think>First,' WHERE reply = 'C';
            """)
        assert complete_prompts(create_client(server.url), "abc") == list("ABC")
    assert Counter(server.received_prompts) == {"a": 1, "b": 2, "c": 2}
