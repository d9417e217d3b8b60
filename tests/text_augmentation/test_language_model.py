"""`ovsgg augment` with a reasoning model, and the location of its reply cache.

A scene is a generated text with its triplets.
"""

import json
import shutil
from pathlib import Path

import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.datasets.scenes import read_scenes
from tests.language.chat_server import RawResponse, run_chat_server
from tests.text_augmentation.helpers import (
    BASE_RELATIONS,
    NOVEL_RELATIONS,
    build_command,
    generate_reply,
    write_training_graph,
)

pytestmark = pytest.mark.usefixtures("wordnet")

REASONING_TOKEN_COUNT = 500


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    write_training_graph(BASE_RELATIONS + NOVEL_RELATIONS)


def run_augment(server, *options, output="data/scenes"):
    """Sends one request at a time, so that `server.received_requests[-1]` is the request being answered."""
    llm_options = f"--llm-url={server.url}", "--llm-model=m", "--llm-concurrency=1"
    return main(build_command(*llm_options, *options, output=output))


def build_completion(content, finish_reason):
    return RawResponse(
        200, json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]})
    )


def reply_as_reasoning_model(request, truncated_content=None):
    """Returns the same errors as OpenAI's reasoning models."""
    if "max_tokens" in request:
        message = "Unsupported parameter: 'max_tokens' is not supported with this model."
    elif request.get("temperature", 1) != 1:
        message = "Unsupported value: 'temperature' does not support 0 with this model."
    elif request["max_completion_tokens"] <= REASONING_TOKEN_COUNT:
        return build_completion(truncated_content, "length")
    else:
        return generate_reply(request["messages"])
    return RawResponse(400, json.dumps({"error": {"message": message, "type": "invalid_request_error"}}))


@pytest.mark.parametrize("content", [None, "", "<think>The user wants"])
def test_augment_stops_at_first_truncated_reply_without_content(content, capsys):
    with run_chat_server(lambda _: reply_as_reasoning_model(server.received_requests[-1], content)) as server:
        assert run_augment(server) == 2
        assert "Raise --llm-max-tokens" in capsys.readouterr().err
        rejected_request, truncated_request = server.received_requests
        assert rejected_request["max_tokens"] == truncated_request["max_completion_tokens"] == 96

        server.received_requests.clear()
        assert run_augment(server, "--llm-max-tokens=4000") == 0
    assert server.received_prompts[0] == truncated_request["messages"][-1]["content"]
    assert (
        len(server.received_requests) == len(set(server.received_prompts)) + 2
    )  # Each parameter is rejected once.
    assert len(read_scenes("data/scenes").scenes) == 5


def test_augment_keeps_truncated_reply_that_has_content():
    with run_chat_server(lambda messages: build_completion(generate_reply(messages), "length")) as server:
        assert run_augment(server) == 0
        server.received_requests.clear()
        assert run_augment(server, "--llm-max-tokens=4000", output="data/second") == 0
    assert not server.received_requests


def test_augment_stores_replies_in_parent_of_output_directory():
    with run_chat_server(generate_reply) as server:
        assert run_augment(server, "--dry-run") == 0
        assert not Path("data").exists()
        assert run_augment(server) == 0
    assert list(Path().rglob("*.sqlite")) == [Path("data/replies.sqlite")]


def test_augment_copies_replies_from_cache_directory():
    with run_chat_server(generate_reply) as server:
        assert run_augment(server, "--llm-replies=cache/replies.sqlite", output="first") == 0
        request_count = len(server.received_requests)
        assert run_augment(server) == 0
        shutil.rmtree("cache")
        assert run_augment(server, output="data/second") == 0
    assert len(server.received_requests) == request_count


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--texts=a.txt", "--llm-max-tokens=9"], "--llm-max-tokens needs --llm-url"),
        (["--llm-url=http://127.0.0.1:1/v1", "--llm-model=m", "--llm-max-tokens=0"], "at least 1, not 0"),
    ],
)
def test_augment_rejects_invalid_token_limit(options, message, capsys):
    assert main(build_command("--dry-run", *options)) == 2
    assert message in capsys.readouterr().err
