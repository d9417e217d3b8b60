"""DPA-SGG's training step and prompt embeddings, in ovsgg_jax and on CLIP from transformers.

DPA-SGG learns prompt prefixes for frozen CLIP. Its global prompts are compared with the full image, and its
local prompts with the subject and object crops.

Both implementations get the same image embeddings and the same distinct prompts. Each workload returns a
number, so that the benchmark can check that the two compute the same result.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
import transformers

from benchmarks.speed.workloads.pytorch import ExecutionMode, enable_tensorfloat32, prepare_model, use_mode
from ovsgg_jax.graphs import SPLITS, VG150_OBJECTS, VG150_PREDICATES
from ovsgg_jax.methods.dpa.batches import DpaBatchSource, StageData
from ovsgg_jax.methods.dpa.config import build_dpa_config
from ovsgg_jax.methods.dpa.data import EmbeddedDataset
from ovsgg_jax.methods.dpa.initialization import build_untrained_model
from ovsgg_jax.methods.dpa.loss import DpaLoss
from ovsgg_jax.methods.dpa.prompt_builder import PromptBuilder
from ovsgg_jax.methods.dpa.prompt_scorer import PromptScorer
from ovsgg_jax.models.text_packing import NO_TOKEN, TokenIds, pad_token_ids
from ovsgg_jax.training.batch_iterator import get_epoch_indices
from ovsgg_jax.training.sharding import make_mesh, shard_batch, shard_tree
from ovsgg_jax.training.step import init_train_state, make_train_step
from ovsgg_jax.training.vocabulary import exclude_names
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder

_BASE_PREDICATES = exclude_names(VG150_PREDICATES, SPLITS["dpa"].novel_predicates)
_PROMPT_CLASSES = VG150_OBJECTS[:30]
_PREFIX_LENGTH, _EMBED_DIM = 12, 512
_BATCH_SIZE = 8  # At the default of 24, the baseline needs over 20 GiB.
_BASELINE_PROMPT_BATCH_SIZE = 500  # for prompt embeddings; larger batches are slower


def build_jax_prompt_workload(clip_directory: Path) -> Callable[[], float]:
    """Returns a workload that embeds the local prompts of 30 classes with the CLIP in `clip_directory`."""
    encoder = load_dual_encoder(clip_directory)
    model = build_untrained_model(build_dpa_config(), encoder, _PREFIX_LENGTH)

    def run_workload() -> float:
        embeddings = PromptScorer(model, encoder).embed_local_prompts(_PROMPT_CLASSES, VG150_PREDICATES)
        return float(np.abs(embeddings).max(axis=-1).sum())

    return run_workload


def build_pytorch_prompt_workload(mode: ExecutionMode, clip_directory: Path) -> Callable[[], float]:
    """Returns the baseline of `build_jax_prompt_workload` in `mode`, with CLIP from `clip_directory`."""
    model = _PyTorchDpa(mode, clip_directory)

    def run_workload() -> float:
        prompts = model.prompt_builder.build_local_prompts(_PROMPT_CLASSES, VG150_PREDICATES)
        with use_mode(mode):
            embeddings = [
                model.embed_prompts(batch)
                for batch in itertools.batched(prompts, _BASELINE_PROMPT_BATCH_SIZE)
            ]
        return torch.cat(embeddings).abs().amax(-1).sum().item()

    return run_workload


def build_jax_step_workload(clip_directory: Path) -> Callable[[], float]:
    """Returns a workload that runs a training step on the CLIP in `clip_directory`, and returns the loss."""
    encoder, config, mesh = load_dual_encoder(clip_directory), build_dpa_config(), make_mesh()
    config.update(steps=100, batch_size=_BATCH_SIZE)
    model = build_untrained_model(config, encoder, _PREFIX_LENGTH)
    batch_source = DpaBatchSource(
        StageData(_generate_dataset(), np.ones(len(_BASE_PREDICATES), bool)),
        None,
        (VG150_OBJECTS, _BASE_PREDICATES),
        PromptBuilder(encoder, _PREFIX_LENGTH),
        encoder.config.text,
        config,
    )
    optimizer, text_params = optax.adam(1e-4), shard_tree(encoder.params["text"], mesh)
    train_step = make_train_step(DpaLoss(encoder.config.text, model.fusion.temperature), optimizer, 0)
    state, steps = init_train_state(model.params, optimizer, mesh), itertools.count()

    def run_workload() -> float:
        nonlocal state
        batch = shard_batch(batch_source[next(steps)], mesh, is_global=True)
        state, metrics = train_step(state, text_params, batch)
        return float(metrics["loss"])

    return run_workload


def build_pytorch_step_workload(mode: ExecutionMode, clip_directory: Path) -> Callable[[], float]:
    """Returns the baseline of `build_jax_step_workload` in `mode`, with CLIP from `clip_directory`."""
    enable_tensorfloat32()
    model, dataset = _PyTorchDpa(mode, clip_directory), _generate_dataset()
    optimizer = torch.optim.Adam([model.prefixes], 1e-4)
    seed, sample_offsets = build_dpa_config().seed, itertools.count(0, _BATCH_SIZE)

    def run_workload() -> float:
        offset = next(sample_offsets)
        image_indices = get_epoch_indices(seed, len(dataset.global_rows), range(offset, offset + _BATCH_SIZE))
        with use_mode(mode, enable_gradients=True):
            loss = model.compute_loss(dataset, image_indices)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_workload


class _PyTorchDpa:
    """DPA-SGG's learned prefixes and loss on the text encoder from transformers."""

    def __init__(self, mode: ExecutionMode, clip_directory: Path) -> None:
        jax.config.update("jax_platforms", "cpu")  # JAX only initializes the prefixes here.
        device, encoder = mode[0], load_dual_encoder(clip_directory)
        jax_model = build_untrained_model(build_dpa_config(), encoder, _PREFIX_LENGTH)
        self._to_tensor = functools.partial(torch.tensor, device=device)
        self._clip = transformers.CLIPModel.from_pretrained(clip_directory).requires_grad_(False).to(device)
        self._text_encoder = prepare_model(self._clip.text_model, mode)
        self._temperature = jax_model.fusion.temperature
        self.prompt_builder = PromptBuilder(encoder, _PREFIX_LENGTH)
        self.prefixes = self._to_tensor(jax_model.params["prefixes"], requires_grad=True)

    def compute_loss(self, dataset: EmbeddedDataset, image_indices: list[int]) -> Any:
        """Returns the local and the global loss of the images at `image_indices`, per triplet."""
        predicate_count = len(_BASE_PREDICATES)
        # Columns: the subject's and the object's embedding rows, their classes, and the predicate.
        triplets = np.concatenate([dataset.triplets[index] for index in image_indices])
        # A group is a class in one role (0 for subject, 1 for object), with one prompt for each predicate.
        groups, group_indices = np.unique(2 * triplets[:, 2:4] + [0, 1], return_inverse=True)
        prompts = self.prompt_builder.build_global_prompts(_BASE_PREDICATES)
        for class_index, role in zip(*np.divmod(groups, 2), strict=True):
            class_prompts = self.prompt_builder.build_local_prompts(
                [VG150_OBJECTS[class_index]], _BASE_PREDICATES
            )
            prompts += class_prompts[role * predicate_count : (role + 1) * predicate_count]
        text_embeddings = self.embed_prompts(prompts).reshape(-1, predicate_count, _EMBED_DIM)
        image_embeddings = self._to_tensor(dataset.embeddings)

        similarities = torch.einsum(
            "tse,tsre->tsr", image_embeddings[triplets[:, :2]], text_embeddings[1 + group_indices]
        )
        probabilities = (similarities / self._temperature).softmax(-1).mean(1)
        local_loss = -probabilities[torch.arange(len(triplets)), torch.as_tensor(triplets[:, 4])].log().sum()

        full_image_rows = [dataset.global_rows[index] for index in image_indices]
        scores = 4 * image_embeddings[full_image_rows] @ text_embeddings[0].T
        labels = [np.isin(range(predicate_count), dataset.triplets[index][:, 4]) for index in image_indices]
        is_positive = self._to_tensor(np.array(labels))
        hinge_losses = (1 + scores[:, None] - scores[:, :, None]).relu()
        global_loss = hinge_losses[is_positive[:, :, None] & ~is_positive[:, None]].sum()
        return (local_loss + global_loss) / len(triplets)

    def embed_prompts(self, prompts: Sequence[TokenIds]) -> Any:
        """Returns the embeddings of `prompts`, in which a negative id selects a prefix vector."""
        token_ids = self._to_tensor(pad_token_ids(prompts)).long()
        token_ids[token_ids == NO_TOKEN] = prompts[0][-1]

        def insert_prefixes(module: Any, inputs: Any, token_embeddings: Any) -> Any:
            prefix_embeddings = self.prefixes.flatten(0, 1)[(-1 - token_ids).clamp(0)]
            return torch.where(token_ids[..., None] < 0, prefix_embeddings, token_embeddings)

        with self._text_encoder.embeddings.token_embedding.register_forward_hook(insert_prefixes):
            pooled_output = self._text_encoder(input_ids=token_ids.clamp(0)).pooler_output
        return torch.nn.functional.normalize(self._clip.text_projection(pooled_output), dim=-1)


def _generate_dataset(image_count: int = 500, box_count: int = 7, triplet_count: int = 6) -> EmbeddedDataset:
    """Approximates Visual Genome: `box_count` and `triplet_count` per image, and Zipf-distributed classes."""
    rng, class_weights = np.random.default_rng(0), 1 / np.arange(1, len(VG150_OBJECTS) + 1)
    embeddings = rng.normal(size=(image_count * (1 + box_count), _EMBED_DIM)).astype(np.float32)
    global_rows, triplets = range(0, len(embeddings), 1 + box_count), []
    for global_row in global_rows:
        class_indices = rng.choice(len(class_weights), box_count, p=class_weights / class_weights.sum())
        box_pairs = rng.integers(box_count, size=(triplet_count, 2))
        predicates = rng.integers(len(_BASE_PREDICATES), size=triplet_count)
        triplets.append(np.column_stack([global_row + 1 + box_pairs, class_indices[box_pairs], predicates]))
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return EmbeddedDataset(embeddings, global_rows, triplets)
