"""Models from transformers at their published sizes, with random weights.

ovsgg_jax loads the same OWL-ViT and CLIP directories as the baselines.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, cast

import tokenizers
import torch
import transformers

from benchmarks.speed.settings import build_object_classes
from ovsgg_jax.graphs import VG150_PREDICATES
from ovsgg_jax.methods.visual.model import VisualModel
from ovsgg_jax.models.swin import SWIN_B, SWIN_T
from ovsgg_jax.weights.dinov2 import load_dinov2
from ovsgg_jax.weights.folder import save_model
from ovsgg_jax.weights.hub import load_packaged_model
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer

_SPECIAL_TOKENS = ("<|startoftext|>", "<|endoftext|>")
_CLIP_VOCABULARY_SIZE = 49_408
_TEMPLATE_WORDS = "a photo of something sitting next standing looking is the"


def write_grounding_dino(directory: Path, backbone: str) -> None:
    """Saves Grounding DINO with `backbone` ("swint" or "swinb") and its tokenizer in `directory`."""
    swin = {"swint": SWIN_T, "swinb": SWIN_B}[backbone]
    swin_settings: dict[str, Any] = {
        "embed_dim": swin.embed_dim,
        "depths": swin.depths,
        "num_heads": swin.num_heads,
        "window_size": swin.window_size,
        "out_indices": [2, 3, 4],
    }
    config = transformers.GroundingDinoConfig(backbone_config=transformers.SwinConfig(**swin_settings))
    _build_random_model(transformers.GroundingDinoForObjectDetection, config).save_pretrained(directory)
    load_bert_tokenizer().save(str(directory / "tokenizer.json"))


def write_owlvit(directory: Path) -> None:
    """Saves OWL-ViT B/32 and a tokenizer in `directory`."""
    config = transformers.OwlViTConfig(initializer_factor=0.02)
    model = _build_random_model(transformers.OwlViTForObjectDetection, config)
    # Random text embeddings are nearly equal, so one patch would take every top detection and leave no
    # pair to rank. With these weights, all patches have the same scores.
    for layer in (model.class_head.dense0, model.class_head.logit_shift, model.class_head.logit_scale):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.normal_(layer.bias)
    model.save_pretrained(directory)
    _save_clip_tokenizer(directory)


def write_clip(directory: Path) -> None:
    """Saves CLIP ViT-B/32 and a tokenizer in `directory`."""
    _build_random_model(transformers.CLIPModel, transformers.CLIPConfig()).save_pretrained(directory)
    _save_clip_tokenizer(directory)


def write_dinov2(directory: Path) -> None:
    """Saves DINOv2 ViT-S/14 in `directory`."""
    config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    _build_random_model(transformers.Dinov2Model, config).save_pretrained(directory)


def write_sentence_encoder(directory: Path) -> None:
    """Saves a BERT of the size of all-MiniLM-L6-v2 in `directory`."""
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    _build_random_model(transformers.BertModel, config).save_pretrained(directory)


def write_visual_scorer(
    directory: Path, owlvit_directory: Path, dinov2_directory: Path, sentence_encoder_directory: Path
) -> None:
    """Saves the packaged visual scorer in `directory`, with its encoders read from the given directories.

    It is the default model. It contains the layout scorer, which uses only class names and boxes.
    """
    model = cast(VisualModel, load_packaged_model("visual"))
    local_model = dataclasses.replace(
        model,
        layout_vocabulary=dataclasses.replace(model.layout_vocabulary, text_encoder=str(owlvit_directory)),
        detector=str(owlvit_directory),
        image_encoder=str(dinov2_directory),
        image_encoder_checksum=load_dinov2(str(dinov2_directory)).checksum,
        sentence_encoder=str(sentence_encoder_directory),
    )
    save_model(local_model, directory)


def _build_random_model(model_class: type, config: transformers.PretrainedConfig) -> Any:
    torch.manual_seed(0)
    return model_class(config)


def _save_clip_tokenizer(directory: Path) -> None:
    """As in CLIP's tokenizer, a common word is one token, and the special tokens have the highest ids."""
    tokenizer = tokenizers.CharBPETokenizer()
    ascii_characters = " ".join(map(chr, range(33, 127)))
    texts = [*build_object_classes(1200), *VG150_PREDICATES, _TEMPLATE_WORDS, ascii_characters]
    tokenizer.train_from_iterator(texts, min_frequency=1, special_tokens=[], show_progress=False)
    tokenizer.save_model(str(directory))
    tokens = ["!", *sorted(tokenizer.get_vocab().keys() - {"!"})]
    unused_count = _CLIP_VOCABULARY_SIZE - len(tokens) - len(_SPECIAL_TOKENS)
    tokens += [*(f"<unused{index}>" for index in range(unused_count)), *_SPECIAL_TOKENS]
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
