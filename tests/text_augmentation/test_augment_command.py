"""`ovsgg augment` with a fake language model on loopback, and with text files.

A scene is a short text with its triplets. A triplet that occurs f times gets a quota of `--gamma` / f scenes,
and `--budget` limits their total. A word is aligned to a class name if their WordNet distance is below
`--delta`. `--towers` names the image and text encoders.
"""

import re
import subprocess
import sys
import threading
from collections import Counter

import pytest

from ovsgg_jax.cli import main
from ovsgg_jax.datasets.scenes import read_scenes
from ovsgg_jax.graphs import Relation
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from tests.language.chat_server import RawResponse, run_chat_server
from tests.text_augmentation.helpers import (
    BASE_RELATIONS,
    NOVEL_RELATIONS,
    build_command,
    generate_reply,
    get_pipeline_step,
    write_training_graph,
)

pytestmark = pytest.mark.usefixtures("wordnet")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_training_graph(BASE_RELATIONS + NOVEL_RELATIONS)


def count_labels(scenes):
    return Counter(
        (triplet.subject, triplet.predicate, triplet.object)
        for scene in scenes.scenes
        for triplet in scene.triplets
    )


def test_augment_writes_aligned_described_and_tokenized_scenes(capsys):
    with run_chat_server(generate_reply) as server:
        assert main(build_command(server=server)) == 0
    scenes, encoder = read_scenes("out"), load_dual_encoder("random")
    assert count_labels(scenes) == {
        ("man", "wearing", "hat"): 4,
        ("man", "riding", "horse"): 1,
        ("man", "riding", "dog"): 5,
    }
    scene = next(scene for scene in scenes.scenes if scene.text == "A man is riding a horse on day 1.")
    triplet = scene.triplets[1]
    assert (triplet.subject_text, triplet.object_text) == ("a calm man", "a brown puppies")
    expected = encoder.tokenize_descriptions([scene.text, triplet.subject_text, triplet.object_text])
    assert [scene.tokens, triplet.subject_tokens, triplet.object_tokens] == expected
    assert (scenes.tokenizer, scenes.novel_predicates) == (encoder.tokenizer_checksum, ("under",))
    assert not scenes.novel_names_known
    output = capsys.readouterr().out
    assert "At most 50 requests" in output and len(server.received_requests) == 20
    for outcome in ("kept", "align to a novel predicate", "have no predicate", "have no subject or object"):
        assert f"5  25.0% {outcome}" in output


def test_augment_ignores_novel_annotations_when_novel_names_are_allowed():
    with run_chat_server(generate_reply) as server:
        assert main(build_command("--allow-novel-names", server=server)) == 0
        request_count = len(server.received_requests)
        write_training_graph([Relation(2, "Under", 0)] * 9 + BASE_RELATIONS)
        assert main(build_command("--allow-novel-names", server=server, output="second")) == 0
        assert len(server.received_requests) == request_count
    scenes = read_scenes("out")
    assert scenes == read_scenes("second") and scenes.novel_names_known
    assert "A dog is under a dog on day 1." in [scene.text for scene in scenes.scenes]
    assert count_labels(scenes)["dog", "under", "horse"] == len(scenes.scenes) == 7


def test_augment_counts_malformed_replies_and_excludes_novel_names(capsys):
    def handle_request(messages):
        prompt, step = messages[-1]["content"], get_pipeline_step(messages)
        if step == "scene":
            invalid_replies = {"2": "Sorry, no.", "3": "A man wearing a hat underneath a tree."}
            return invalid_replies.get(prompt[-1]) or generate_reply(messages)
        return "Subject: a man under a tree\nObject: a hat" if "day 4" in prompt else "As an AI, I"

    with run_chat_server(handle_request) as server:
        assert main(build_command(server=server)) == 0
    scenes = read_scenes("out")
    assert count_labels(scenes) == {("man", "wearing", "hat"): 2, ("man", "riding", "horse"): 1}
    assert "under" not in repr(scenes.scenes)
    assert "11 answered, 0 reused from disk, 6 of those malformed, 0 failed" in capsys.readouterr().out


def test_augment_resends_only_failed_requests(capsys):
    def handle_request(messages):
        prompt = messages[-1]["content"]
        if prompt.endswith("Scene 3"):
            server.shutdown_event.wait()
        if server.received_prompts.count(prompt) == 1:
            return RawResponse(429, "slow down", {"retry-after-ms": "1"})
        return generate_reply(messages)

    with run_chat_server(handle_request) as server:
        assert main(build_command("--llm-timeout", "1", "--llm-retries", "1", server=server)) == 1
        assert "no reply in 1 s" in capsys.readouterr().err
        server.generate_response, server.received_requests = generate_reply, []
        assert main(build_command(server=server, output="second")) == 0
    assert [len(read_scenes(output).scenes) for output in ("out", "second")] == [4, 5]
    assert len(server.received_requests) == 4


@pytest.mark.slow
def test_augment_resends_only_in_flight_requests_after_kill(tmp_path):
    blocked_requests, lock, answered_prompts = threading.Semaphore(0), threading.Lock(), []

    def handle_request(messages):
        with lock:
            if len(answered_prompts) < 7:
                answered_prompts.append(messages[-1]["content"])
                return generate_reply(messages)
        blocked_requests.release()
        return server.shutdown_event.wait()

    with run_chat_server(handle_request) as server:
        code = "import sys, ovsgg_jax.cli; sys.exit(ovsgg_jax.cli.main())"
        with subprocess.Popen(
            [sys.executable, "-c", code, *build_command("--llm-concurrency", "2", server=server)]
        ) as process:
            are_both_blocked = blocked_requests.acquire(timeout=120) and blocked_requests.acquire(timeout=120)
            process.kill()
        assert are_both_blocked and not list(tmp_path.glob("out*"))
        server.generate_response, server.received_requests = generate_reply, []
        assert main(build_command(server=server)) == 0
        assert len(server.received_requests) == 20 - 7 and not set(answered_prompts) & set(
            server.received_prompts
        )
        assert main(build_command("--llm-replies=empty.sqlite", server=server, output="uninterrupted")) == 0
    assert read_scenes("out") == read_scenes("uninterrupted")


def test_augment_dry_run_prints_request_count_without_sending(capsys, tmp_path):
    with run_chat_server(generate_reply) as server:
        assert main(build_command("--dry-run", "--budget", "3", server=server)) == 0
    assert re.search("At most 30 requests.*3 for scenes.*3 for triplets", capsys.readouterr().out, re.DOTALL)
    assert not server.received_requests and not (tmp_path / "out").exists()


def test_augment_needs_no_language_model_for_texts_with_triplets(tmp_path):
    (tmp_path / "texts.csv").write_text(
        "caption,scene_graph\n"
        'a man riding a white horse,"( man , ride , horse ) , ( horse , is , white )"\n'
        'a man on horseback,"( man , ride , horse )"\n'
        'a dog in a cap under a man,"( dog , wear , cap )"\n'
        'a dog below a horse,"( dog , under , horse )"\n'
    )
    assert main(build_command("--texts", "texts.csv", "--gamma", "8")) == 0
    base_scenes = read_scenes("out")
    assert count_labels(base_scenes) == {("man", "riding", "horse"): 2}
    assert base_scenes.scenes[0].triplets[0].object_text == "white horse: a man riding a white horse"
    assert main(build_command("--texts", "texts.csv", "--allow-novel-names", output="with-novel")) == 0
    expected = [("man", "riding", "horse"), ("dog", "wearing", "hat"), ("dog", "under", "horse")]
    assert count_labels(read_scenes("with-novel")) == Counter(expected)


def test_augment_budget_limits_triplet_extraction_requests(tmp_path):
    (tmp_path / "texts.txt").write_text("".join(f"A man rides puppy {number}.\n" for number in range(50)))
    with run_chat_server(generate_reply) as server:
        assert main(build_command("--texts", "texts.txt", "--budget", "3", server=server)) == 0
    assert Counter(get_pipeline_step(request["messages"]) for request in server.received_requests) == {
        "triplets": 3,
        "descriptions": 3,
    }


@pytest.mark.usefixtures("spacy_model")
def test_augment_parses_plain_texts(tmp_path):
    (tmp_path / "texts.txt").write_text("Two dogs wearing red hats.\nA sunny day.\n")
    assert main(build_command("--texts", "texts.txt")) == 0
    assert count_labels(read_scenes("out")) == {("dog", "wearing", "hat"): 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--novel-predicates", "undre"], "not in the data: undre"),
        (["--novel-predicates", "under,riding,wearing"], "no relation with a base predicate"),
        (["--gamma", "0.4"], "a quota of 0 scenes"),
        (["--delta", "nan"], "--delta"),
        (["--budget", "0"], "--budget"),
        (["--llm-concurrency", "0"], "--llm-concurrency"),
        (["--llm-model", ""], "needs --llm-model"),
        (["--towers", "./absent"], "absent"),
        (["--texts", "absent.txt"], "absent.txt"),
        (["--out", "train.jsonl"], "nothing is overwritten"),
    ],
)
def test_augment_rejects_invalid_arguments_before_any_request(options, message, capsys):
    with run_chat_server(generate_reply) as server:
        assert main(build_command(*options, server=server)) == 2
    assert message in capsys.readouterr().err and not server.received_requests


def test_augment_requires_scene_source_and_split(capsys):
    assert main(build_command()) == 2
    with pytest.raises(SystemExit):
        main(build_command(split_options=()))
    assert re.search("--llm-url.*--split --novel-predicates is required", capsys.readouterr().err, re.DOTALL)


def test_augment_writes_nothing_without_usable_scenes(tmp_path, capsys):
    with run_chat_server(lambda _: "Sorry.") as server:
        assert main(build_command(server=server)) == 2
    assert "no scene is left" in capsys.readouterr().err and not (tmp_path / "out").exists()
