"""The OWL-ViT and CLIP baselines from transformers, including image decoding."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from benchmarks.speed.settings import build_object_classes
from benchmarks.speed.workloads.onnx_runtime import ONNX_FILE_NAME, load_pixels
from benchmarks.speed.workloads.pytorch import ExecutionMode, prepare_model, use_mode
from ovsgg_jax.graphs import VG150_PREDICATES, read_graphs

_PROMPT_PREFIX = "a " * 12  # the length of DPA-SGG's learned prefix


class CachedOwlViT(torch.nn.Module):
    """OWL-ViT from `model_directory`, with the text embeddings of `class_count` classes precomputed."""

    def __init__(self, model_directory: Path, class_count: int) -> None:
        super().__init__()
        self.model: Any = transformers.OwlViTForObjectDetection.from_pretrained(model_directory)
        tokenizer = transformers.CLIPTokenizer.from_pretrained(model_directory, pad_token="!")
        texts = [f"a photo of a {name}" for name in build_object_classes(class_count)]
        with torch.no_grad():
            output = self.model.owlvit.get_text_features(
                **tokenizer(texts, padding=True, return_tensors="pt")
            )
        self.text_embeddings = torch.nn.Buffer(output.pooler_output[None])

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the class logits and the boxes for `pixels`."""
        feature_map, _ = self.model.image_embedder(pixels)
        features = feature_map.flatten(1, 2)
        logits, _ = self.model.class_predictor(features, self.text_embeddings)
        return logits, self.model.box_predictor(features, feature_map)


def build_owlvit_workload(
    mode: ExecutionMode, model_directory: Path, image_directory: Path, class_count: int
) -> Callable[[], None]:
    """Returns a workload that detects `class_count` classes in each JPEG file of `image_directory`.

    Args:
        mode: The PyTorch device and compilation setting.
        model_directory: A checkpoint in the format of transformers.
        image_directory: The input images.
        class_count: The number of object classes.
    """
    model = prepare_model(CachedOwlViT(model_directory, class_count), mode)

    def run_workload() -> None:
        for path in image_directory.glob("*.jpg"):
            with use_mode(mode):
                model(torch.from_numpy(load_pixels(path)).to(mode[0]))

    return run_workload


def write_owlvit_onnx(output_directory: Path, model_directory: Path, class_count: int) -> None:
    """Exports `CachedOwlViT(model_directory, class_count)` to an ONNX file in `output_directory`."""
    model, pixels = CachedOwlViT(model_directory, class_count).eval(), torch.zeros(1, 3, 768, 768)
    torch.onnx.export(
        model, (pixels,), output_directory / ONNX_FILE_NAME, input_names=["pixels"], verbose=False
    )


def build_clip_workload(
    mode: ExecutionMode, model_directory: Path, image_directory: Path
) -> Callable[[], None]:
    """Returns a workload that embeds each image of `image_directory` and the crops of its boxes.

    As in ovsgg_jax, the prompts of each class are encoded once, so they count only toward start-up.

    Args:
        mode: The PyTorch device and compilation setting.
        model_directory: A checkpoint in the format of transformers.
        image_directory: The input images and their graph file.
    """
    device = mode[0]
    model = transformers.CLIPModel.from_pretrained(model_directory).to(device)
    tokenizer = transformers.CLIPTokenizer.from_pretrained(model_directory)
    processor = transformers.CLIPImageProcessorPil()
    graphs = list(read_graphs(image_directory / "graphs.jsonl"))
    image_encoder = prepare_model(model.vision_model, mode)
    for name in {node.name for graph in graphs for node in graph.objects}:
        texts = [
            f"{_PROMPT_PREFIX}{subject_name} {predicate} {object_name}"
            for subject_name, object_name in ((name, "something"), ("something", name))
            for predicate in VG150_PREDICATES
        ]
        with use_mode(mode):
            model.text_model(**tokenizer(texts, padding=True, return_tensors="pt").to(device))

    def run_workload() -> None:
        for graph in graphs:
            image = Image.open(str(graph.image))
            boxes = (node.box for node in graph.objects)
            crops = [image, *(image.crop((x1, y1, x2 + 4, y2 + 4)) for x1, y1, x2, y2 in boxes)]
            inputs = processor([crop.resize((224, 224)) for crop in crops], return_tensors="pt")
            with use_mode(mode):
                image_encoder(**inputs.to(device))

    return run_workload
