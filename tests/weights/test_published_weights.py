"""OWL-ViT, SigLIP, Swin-T and BERT with their published weights, against the transformers library."""

import jax
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.models.bert import Bert, BertConfig
from ovsgg_jax.models.inputs import PADDING, build_phrase_mask
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.models.owlvit import OwlViT
from ovsgg_jax.models.prompts import tokenize_prompt
from ovsgg_jax.models.swin import SWIN_T, FeatureMap, Swin
from ovsgg_jax.weights.conversion import convert_state_dict
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT, SIGLIP, load_dual_encoder
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer
from ovsgg_jax.weights.owlvit import load_owlvit
from ovsgg_jax.weights.transformers_key_map import IGNORED_KEYS, build_key_map, rename_to_published_keys
from tests.oracles.ovsgtr import weights
from tests.ovsgtr_oracle import ACTIVATION_TOLERANCE, assert_close
from tests.weights.test_dual_encoder import assert_embeddings_match
from tests.weights.transformers_models import UNUSUAL_TEXTS

pytestmark = pytest.mark.slow

BERT = "google-bert/bert-base-uncased"
NAMES = ["person", "sky", "car", "building", "a photo of a tree", "a photo of a shirt", "St. Bernard!"]


@pytest.fixture(autouse=True)
def single_threaded_torch():
    """On a loaded machine, PyTorch's threads spend most of their time in synchronization."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def owlvit():
    return load_owlvit()


@pytest.fixture(scope="module")
def owlvit_processor():
    return transformers.OwlViTProcessor.from_pretrained(OWLVIT)


def assert_token_ids_match(tokenizer, reference, texts):
    assert {x: tokenizer.encode(x).ids for x in texts} == {x: reference(x).input_ids for x in texts}


def convert_backbone(reference, name, prefix):
    """Converts `reference` with the key map that reads it as the backbone `name` of Grounding DINO."""
    state_dict = {f"{prefix}.{key}": value.numpy() for key, value in reference.state_dict().items()}
    shapes = {name: get_ovsgtr_shapes(OvSGTRConfig())[name]}
    return convert_state_dict(
        rename_to_published_keys(state_dict), build_key_map(), shapes, IGNORED_KEYS, name
    )[name]


def test_owlvit_tokenizer_matches_transformers(owlvit, owlvit_processor):
    assert_token_ids_match(owlvit.tokenizer, owlvit_processor.tokenizer, UNUSUAL_TEXTS)


def test_owlvit_matches_transformers(real_data, owlvit, owlvit_processor):
    paths = sorted((real_data / "vrd/sg_train_images").iterdir())[:2]
    images = [Image.open(path).convert("RGB") for path in paths]
    reference = transformers.OwlViTForObjectDetection.from_pretrained(OWLVIT).eval()
    inputs = owlvit_processor(text=[NAMES] * 2, images=images, return_tensors="pt")
    expected = reference(**inputs)

    text_embeddings = owlvit.embed_texts(NAMES)
    detect_objects = jax.jit(jax.vmap(OwlViT(owlvit.config).apply, (None, 0)))
    output = detect_objects({"params": owlvit.params}, np.stack([owlvit.resize_image(x) for x in images]))
    logits = np.asarray(output.compute_logits(text_embeddings))

    np.testing.assert_allclose(text_embeddings, expected.text_embeds[0], rtol=0, atol=1e-4)
    np.testing.assert_allclose(output.boxes, expected.pred_boxes, rtol=0, atol=1e-4)
    np.testing.assert_allclose(jax.nn.sigmoid(logits), expected.logits.sigmoid(), rtol=0, atol=1e-4)
    # Logits go to -16, and transformers' own differ from its float64 results by up to 3e-4. The tolerance is
    # therefore also relative, and the error against float64 must be comparable to that of transformers.
    np.testing.assert_allclose(logits, expected.logits, rtol=1e-4, atol=1e-4)
    float64_logits = reference.double()(**inputs).logits.numpy()
    reference_error = np.linalg.norm(expected.logits.numpy() - float64_logits)
    assert np.linalg.norm(logits - float64_logits) < 1.5 * reference_error


def test_siglip_matches_transformers():
    encoder, image = load_dual_encoder(SIGLIP), open_image(sample_photo())
    tokenizer = transformers.SiglipTokenizer.from_pretrained(SIGLIP)
    assert_token_ids_match(encoder.tokenizer, tokenizer, [*UNUSUAL_TEXTS, "tv/monitor"])

    token_ids = tokenizer(NAMES, padding="max_length", return_tensors="pt").input_ids
    image_inputs = transformers.SiglipImageProcessorPil.from_pretrained(SIGLIP)(image, return_tensors="pt")
    expected = transformers.SiglipModel.from_pretrained(SIGLIP)(token_ids, **image_inputs)
    assert_embeddings_match(encoder, expected, NAMES, image, tolerance=1e-4)


def test_swin_matches_transformers():
    reference = transformers.SwinBackbone.from_pretrained(
        "microsoft/swin-tiny-patch4-window7-224", out_indices=[2, 3, 4]
    )
    params = convert_backbone(reference, "swin", "model.backbone.conv_encoder.model")
    pixels = weights.normalise(weights.image("a", 301, 389))  # a synthetic image; "a" is its seed

    feature_maps = jax.jit(Swin(SWIN_T).apply)({"params": params}, FeatureMap(pixels, np.array([301, 389])))

    expected_maps = reference(torch.from_numpy(pixels).permute(2, 0, 1)[None]).feature_maps
    for actual, expected in zip(feature_maps, expected_maps, strict=True):
        assert_close(actual.values, expected[0].permute(1, 2, 0), ACTIVATION_TOLERANCE)


def test_bert_matches_transformers():
    reference = transformers.BertModel.from_pretrained(BERT)
    params = convert_backbone(reference, "bert", "model.text_backbone")
    tokens = tokenize_prompt(
        load_bert_tokenizer(), ("t-shirt", "St. Bernard", "café"), ("riding", "in front of")
    )
    valid_mask = tokens.phrase_ids != PADDING

    features = jax.jit(Bert(BertConfig()).apply)(
        {"params": params}, tokens.ids, tokens.positions, tokens.phrase_ids
    )

    expected = reference(
        input_ids=torch.tensor(tokens.ids[valid_mask])[None],
        position_ids=torch.tensor(tokens.positions[valid_mask])[None],
        attention_mask=torch.tensor(build_phrase_mask(tokens.phrase_ids[valid_mask]))[None, None],
    )
    assert_close(features[valid_mask], expected.last_hidden_state[0], ACTIVATION_TOLERANCE)


def test_packaged_bert_tokenizer_matches_transformers():
    tokenizer, reference = load_bert_tokenizer(), transformers.AutoTokenizer.from_pretrained(BERT)
    assert tokenizer.get_vocab() == reference.get_vocab()
    assert_token_ids_match(tokenizer, reference, ["T-shirt. St. Bernard. Café 猫. man's skateboarder."])
