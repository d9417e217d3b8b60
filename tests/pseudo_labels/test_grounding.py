"""Grounding with a small, randomly initialized OWL-ViT."""

from ovsgg_jax.datasets.formats.captions import CaptionedImage
from ovsgg_jax.detectors.feature_cache import get_feature_cache_directory
from ovsgg_jax.pseudo_labels import grounding
from ovsgg_jax.pseudo_labels.grounding import ParsedImage, ground_captions, load_grounding_detector


def test_parsed_image_repr_is_stable():
    assert repr(ParsedImage(CaptionedImage("a.jpg", ()), ())) == (
        "Parsed(photo=Captioned(image='a.jpg', captions=(), id=None, grounded=None), triplets=())"
    )


def test_ground_captions_is_independent_of_batch_size_and_cache(image_files, monkeypatch, tmp_path):
    monkeypatch.setenv("OVSGG_CACHE", str(tmp_path / "cache"))
    images = [
        ParsedImage(CaptionedImage(str(file), ()), ((f"cat {file.stem}", "near", "dog"),))
        for file in image_files
    ]

    def compute_labels(batch_size, cache_features):
        monkeypatch.setattr(grounding, "get_default_batch_size", lambda: batch_size)
        return list(ground_captions(images, load_grounding_detector("random", "float32", cache_features), 0))

    expected = compute_labels(batch_size=1, cache_features=False)
    assert all(graph.relations for graph in expected)
    assert not get_feature_cache_directory().exists()
    for _ in range(2):  # The first run fills the cache, and the second reads it.
        assert compute_labels(batch_size=4, cache_features=True) == expected
    assert len(list(get_feature_cache_directory().rglob("*.npz"))) == len(images)
