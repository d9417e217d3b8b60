"""Tests the rule-based caption parser."""

import csv
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import captions as benchmark
from ovsgg_jax.errors import InputError
from ovsgg_jax.language import parsing
from ovsgg_jax.language.parsing import parse_captions

pytestmark = pytest.mark.usefixtures("spacy_model")

EXPECTED_TRIPLETS = {
    "A woman rides a brown horse.": "woman, riding, horse",
    "two dogs are sleeping under the tables": "dog, sleeping under, table",
    "A bus parked in front of a church": "bus, parked in front of, church",
    "A cat sitting on top of a suitcase": "cat, sitting on top of, suitcase",
    "a lamp to the left of the sofa": "lamp, to the left of, sofa",
    "A boy in a red t-shirt holding a tennis racket": "boy, wearing, t-shirt; boy, holding, tennis racket",
    "A girl eats a hot dog in a park": "girl, eating, hot dog; girl, in, park",
    "A desk with a laptop, a mug and two pens": "desk, with, laptop; desk, with, mug; desk, with, pen",
    "A man and a child flying a kite": "man, flying, kite; child, flying, kite",
    "A man on a horse and a woman on a bike": "man, on, horse; woman, on, bike",
    "A group of people standing near a bus": "person, standing near, bus",
    "a close up of a bowl of soup on a tray": "soup, in, bowl; bowl, on, tray",
    "a hat on the snowman\u2019s head": "snowman, has, head; hat, on, head",
    "the wheel of a truck": "wheel, of, truck",
    "A shelf with books on it": "book, on, shelf",
    "A man at a table with a cake on it": "man, at, table; cake, on, table",
    "Beans in a jar; carrots in a bowl": "bean, in, jar; carrot, in, bowl",
    "chili, rice and broccoli on a plate": "chili, on, plate; rice, on, plate; broccoli, on, plate",
    "urinal on the wall": "urinal, on, wall",
    "A man with no shirt riding a horse": "man, riding, horse",
    "The boy isn't wearing a helmet": "",
    "the bench the woman is sitting on": "woman, sitting on, bench",
    "A roof covered in snow": "snow, covering, roof",
    "a cart pulled by a donkey": "donkey, pulling, cart",
    "A girl laughs while she holds a rabbit": "girl, holding, rabbit",
    "A trash can on the grass": "trash can, on, grass",
    "A plate of beans, rice and carrots.": "bean, on, plate; rice, on, plate; carrot, on, plate",
    "A bowl of apples and oranges on a table": "apple, in, bowl; orange, in, bowl; bowl, on, table",
    "A bowl of soup and a spoon on a table": "soup, in, bowl; bowl, on, table; spoon, on, table",
    "A plate of pasta and glass of wine": "pasta, on, plate; wine, in, glass",
    "A cup of coffee and donuts on a table": "coffee, in, cup; cup, on, table; donut, on, table",
    "A painting of a cat and a dog": "painting, of, cat; painting, of, dog",
    "A woman sitting on a stool, a bag on her lap.": "woman, sitting on, stool; bag, on, lap",
    "A man on a horse, a hat on his head, rope in hand": "man, on, horse; hat, on, head; rope, in, hand",
    "A man sits at a desk, a laptop in front of him": "man, sitting at, desk; laptop, in front of, man",
    "A man walking down a street, a dog at his side": "man, walking down, street; dog, beside, man",
    "A boy holding a cup and a pen in a park": "boy, holding, cup; boy, holding, pen; boy, in, park",
    "A stool on the left side of a piano.": "stool, to the left of, piano",
    "A lamp on the right-hand side of the bed": "lamp, to the right of, bed",
    "A lamp on the sofa's left side": "lamp, to the left of, sofa",
    "A parrot on a man's right hand": "man, has, hand; parrot, on, hand",
    "A logo on the side of a bus": "logo, on side of, bus",
    "A pizza being cut by a chef.": "chef, cutting, pizza",
    "A cake cut by a man and a woman": "man, cutting, cake; woman, cutting, cake",
    "A dog being walked by a woman": "woman, walking, dog",
    "A dog being washed in a tub by a man": "dog, washed in, tub; man, washing, dog",
    "A suitcase being picked up by a man": "man, picking up, suitcase",
    "A cat curled up by a fireplace": "cat, curled by, fireplace",
    "A shelf of plates, cups and bowls": "plate, on, shelf; cup, on, shelf; bowl, on, shelf",
    "A crate of apples and plums": "apple, in, crate; plum, in, crate",
    "A man standing by a car, his arms crossed": "man, standing by, car",
    "A woman lying on a bed, a book open on her chest": "woman, lying on, bed; book, on, chest",
    "To the left of the sofa is a lamp": "lamp, to the left of, sofa",
    "A cup by the right side of a plate": "cup, to the right of, plate",
    "A lamp on the left side of a bed and a chair on the right": "lamp, to the left of, bed",
    "A boat docked by a pier": "boat, docked by, pier",
    "A car parked by a tree": "car, parked by, tree",
    "a clock with red on its face": "",
    "A kite in the air on a sunny day": "",
    "A beautiful sunset.": "",
    "": "",
}


@pytest.mark.parametrize(("caption", "expected"), EXPECTED_TRIPLETS.items())
def test_parse_captions_returns_expected_triplets(caption, expected):
    (triplets,) = parse_captions([caption])
    assert "; ".join(map(", ".join, triplets)) == expected


def test_parse_captions_ignores_case_whitespace_and_batch_order():
    reformatted_captions = [
        f" {caption.upper()}\n".replace(" ", "\u00a0 ") for caption in reversed(EXPECTED_TRIPLETS)
    ]
    assert list(parse_captions(reformatted_captions))[::-1] == [
        next(parse_captions([caption])) for caption in EXPECTED_TRIPLETS
    ]


WORDS = sorted(
    {word for caption in EXPECTED_TRIPLETS for word in caption.split()} | {",", ".", "'s", "that", "there"}
)


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=14).map(" ".join))
def test_parse_captions_returns_unique_triplets_without_self_loops(text):
    (triplets,) = parse_captions([text])
    assert len(set(triplets)) == len(triplets)
    assert all(all(map(str.strip, triplet)) and triplet[0] != triplet[2] for triplet in triplets)


def test_parse_captions_reports_missing_spacy_or_model(monkeypatch):
    monkeypatch.setattr(parsing, "_load_tagger", parsing._load_tagger.__wrapped__)
    monkeypatch.setattr(parsing, "SPACY_MODEL", "en_absent")
    with pytest.raises(InputError, match="python -m spacy download en_absent"):
        parse_captions(["a cat"])
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(InputError, match=r"pip install .*spacy"):
        parse_captions(["a cat"])


def test_caption_benchmark_computes_precision_recall_and_f1():
    ground_truth = benchmark.parse_factual_graph(
        "( men , sit on , park bench ) , ( men , is , 2 ) , ( dog , have , leg )"
    )
    triplets = [("man", "sitting on", "bench"), ("legs", "of", "dog"), ("dog", "on", "bench")]
    normalize_to_head_noun, normalize_to_full_name, _ = benchmark.MATCH_KEYS.values()
    assert benchmark.compute_metrics([ground_truth], [triplets], normalize_to_head_noun) == pytest.approx(
        (2 / 3, 1, 4 / 5)
    )
    assert benchmark.compute_metrics([ground_truth], [triplets], normalize_to_full_name) == pytest.approx(
        (1 / 3, 1 / 2, 2 / 5)
    )


def test_parse_captions_meets_f1_threshold_on_factual_dev(real_data):
    """FACTUAL is a benchmark of captions with hand-annotated scene graphs."""
    with (real_data / "factual/dev.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    ground_truth = [benchmark.parse_factual_graph(row["scene_graph"]) for row in rows]
    triplets = list(parse_captions(row["caption"] for row in rows))
    assert (
        benchmark.compute_metrics(ground_truth, triplets, next(iter(benchmark.MATCH_KEYS.values())))[2] > 0.75
    )
