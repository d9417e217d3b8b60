"""Small models of the transformers library with every parameter random, and their inputs.

By default most of their tensors are constant, which would hide swapped keys.
"""

import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

_BYTES = sorted(ByteLevel.alphabet())
_PIECES = [*_BYTES, *(f"{byte}</w>" for byte in _BYTES), "ca", "cat</w>"]
VOCABULARY = {piece: index for index, piece in enumerate([*_PIECES, "<|startoftext|>", "<|endoftext|>"])}
MERGES = [("c", "a"), ("ca", "t</w>")]
NAMES = ["cat", "a cat", "a Cat!", "a café", "", "🐶", "t-shirt", "x" * 14]
UNUSUAL_TEXTS = [
    *("", " ", "!", "wow!!", "a!b", "?!", "Person", "TV", "t-shirt", "St. Bernard", "man's hat", "R2-D2 100"),
    *("café", "cafe\u0301", "CRÈME BRÛLÉE", "Straße", "İstanbul", "ΟΔΟΣ", "猫", "🐶", "👩‍🚀 suit"),
    *("  two\t words\r\n", "no\u00a0break", "<b>", "$x$", "&amp;", "it\u2019s"),
]
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8))

_LAYER_CONFIG = {
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "layer_norm_eps": 1e-2,
    "num_attention_heads": 2,
}
_CLIP_TEXT_CONFIG = _LAYER_CONFIG | {
    "hidden_size": 16,
    "bos_token_id": len(_PIECES),
    "eos_token_id": len(_PIECES) + 1,
    "vocab_size": len(VOCABULARY),
}
_CLIP_VISION_CONFIG = _LAYER_CONFIG | {"hidden_size": 24, "image_size": 32, "patch_size": 8}


def randomize_parameters(model):
    """Overwrites every parameter of `model` with seeded random values, and returns it."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.normal_(float("norm" in name and "weight" in name), 0.2, generator=generator)
    return model


def write_bpe_files(directory):
    """Writes the CLIP tokenizer as the two files that the Hugging Face Hub has."""
    (directory / "vocab.json").write_text(json.dumps(VOCABULARY))
    (directory / "merges.txt").write_text("#version: 0.2\n" + "\n".join(map(" ".join, MERGES)))


def save_owlvit(directory):
    """Saves an OWL-ViT and its processor, and returns its output for `IMAGE` and `NAMES`."""
    config = transformers.OwlViTConfig(
        text_config=_CLIP_TEXT_CONFIG,
        vision_config=_CLIP_VISION_CONFIG | {"num_attention_heads": 3},
        projection_dim=16,
    )
    model = randomize_parameters(transformers.OwlViTForObjectDetection(config))
    processor = transformers.OwlViTProcessor(
        transformers.OwlViTImageProcessorPil(size={"height": 32, "width": 32}),
        transformers.CLIPTokenizer(VOCABULARY, MERGES, pad_token="!", model_max_length=16),
    )
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model(**processor(text=[NAMES], images=IMAGE, return_tensors="pt"))


def save_owlv2(directory):
    """Saves and returns an OWLv2 and its processor."""
    config = transformers.Owlv2Config(
        text_config=_CLIP_TEXT_CONFIG, vision_config=_CLIP_VISION_CONFIG, projection_dim=16
    )
    model = randomize_parameters(transformers.Owlv2ForObjectDetection(config))
    processor = transformers.Owlv2Processor(
        transformers.Owlv2ImageProcessorPil(size={"height": 32, "width": 32}),
        transformers.CLIPTokenizer(VOCABULARY, MERGES, pad_token="!", model_max_length=16),
    )
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return model, processor


def save_clip(directory, activation="quick_gelu"):
    """Saves and returns a CLIP and its tokenizer."""
    config = transformers.CLIPConfig(
        text_config=_CLIP_TEXT_CONFIG | {"hidden_act": activation},
        vision_config=_CLIP_VISION_CONFIG | {"hidden_act": activation},
        projection_dim=12,
    )
    model = randomize_parameters(transformers.CLIPModel(config))
    tokenizer = transformers.CLIPTokenizer(VOCABULARY, MERGES)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return model, tokenizer


def save_siglip(directory):
    """Saves and returns a SigLIP and its tokenizer."""
    config = transformers.SiglipConfig(
        text_config=_LAYER_CONFIG | {"hidden_size": 16, "vocab_size": 40, "max_position_embeddings": 32},
        # As in SigLIP So400m, the image size is not a multiple of the patch size.
        vision_config=_LAYER_CONFIG | {"hidden_size": 16, "image_size": 30, "patch_size": 7},
    )
    pieces = ["<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyz"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    model = randomize_parameters(transformers.SiglipModel(config))
    model.save_pretrained(directory)
    tokenizer.save(str(directory / "tokenizer.json"))
    tokenizer.enable_padding(length=32, pad_id=1)
    return model, tokenizer


def build_grounding_dino():
    """Returns a Grounding DINO with the dimensions of `checkpoint_builders.SMALL_CONFIG`."""
    config = transformers.GroundingDinoConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=8, depths=[2, 2, 4, 2], num_heads=[1, 2, 2, 4], window_size=4, out_indices=[2, 3, 4]
        ),
        text_config=transformers.BertConfig(
            hidden_size=16, intermediate_size=24, num_attention_heads=2, num_hidden_layers=2
        ),
        d_model=64,
        encoder_ffn_dim=48,
        decoder_ffn_dim=48,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_n_points=3,
        decoder_n_points=3,
        encoder_layers=2,
        decoder_layers=3,
        num_queries=20,
    )
    model = transformers.GroundingDinoForObjectDetection(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        rng = np.random.default_rng(list(name.encode()))
        if name.endswith(("embeddings.weight", "bias_table", "level_embed")):
            mean, std = 0, 1
        elif name.endswith("output_bbox_embed.layers.2.bias"):
            mean, std = np.array([0, 0, 3, 3]), 0.15  # Keeps box sizes out of the sigmoid's saturated range.
        elif parameter.ndim > 1:
            mean, std = 0, 0.7 / np.sqrt(parameter[0].numel())
        else:
            mean, std = (0 if name.endswith("bias") else 0.7), 0.15
        parameter.copy_(torch.from_numpy(rng.normal(mean, std, parameter.shape)))
    return model
