"""DPA-SGG's batches: examples, and the distinct prompts that they need. All batches have the same shapes.

A text scene is a generated description of an image, with its triplets. A chunk is a fixed-length token
sequence into which several prompts are packed (`models.text_packing`).
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int
from ml_collections import ConfigDict

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.methods.dpa.data import CLASS_COLUMNS, EMBEDDING_COLUMNS, PREDICATE_COLUMN, EmbeddedDataset
from ovsgg_jax.methods.dpa.loss import DpaBatch, DpaExample
from ovsgg_jax.methods.dpa.prompt_builder import PromptBuilder
from ovsgg_jax.models.clip import TextEncoderConfig
from ovsgg_jax.models.inputs import PADDING
from ovsgg_jax.models.text_packing import CHUNK_TOKENS, NO_TOKEN, pack_texts, pad_token_ids
from ovsgg_jax.training.batch_iterator import get_epoch_indices
from ovsgg_jax.training.vocabulary import Vocabulary
from ovsgg_jax.weights.dual_encoder import get_chunk_batch_size

_RNG_STREAM = 1  # Stream 0 shuffles the epochs.
_CHUNK_LENGTH_MULTIPLE = 16


@dataclasses.dataclass(frozen=True)
class StageData:
    """The examples of one training stage, and the predicates that its softmaxes range over."""

    dataset: EmbeddedDataset
    candidate_mask: Bool[np.ndarray, "predicates"]


class DpaBatchSource:
    """Maps a step to its batch: `source[step]`.

    The first `config.steps` batches contain images, and the next `config.text.steps` text scenes, if any.

    Args:
        image_data: The examples of stage 1.
        text_data: The examples of stage 2, or None.
        vocabulary: The object and predicate classes that the triplets index.
        prompt_builder: Tokenizes the prompts.
        text_config: The config of the text encoder, which determines how prompts can be packed.
        config: The run's config, for the step counts, `seed`, `batch_size` and `data.max_triplets`.

    Attributes:
        step_count: The number of batches in both stages together.
    """

    def __init__(
        self,
        image_data: StageData,
        text_data: StageData | None,
        vocabulary: Vocabulary,
        prompt_builder: PromptBuilder,
        text_config: TextEncoderConfig,
        config: ConfigDict,
    ) -> None:
        self._image_data, self._text_data = image_data, text_data
        self._text_config, self._config = text_config, config
        self.step_count = config.steps + (config.text.steps if text_data else 0)
        stages = [stage for stage in (image_data, text_data) if stage]
        max_triplet_count = max(len(triplets) for stage in stages for triplets in stage.dataset.triplets)
        self._triplet_capacity = min(max_triplet_count, config.data.max_triplets)

        # A group has one prompt per predicate. Group 0 has the global prompts, and groups 1 + 2k and
        # 2 + 2k have the prompts with class k as the subject and as the object.
        objects, predicates = vocabulary
        prompts = pad_token_ids(
            prompt_builder.build_global_prompts(predicates)
            + prompt_builder.build_local_prompts(objects, predicates)
        )
        self._prompt_groups = prompts.reshape(-1, len(predicates), prompts.shape[1])
        self._chunks_per_microbatch, self._microbatch_count, self._chunk_length = self._plan_packing(prompts)

    def __getitem__(self, step: int) -> DpaBatch:
        rng = np.random.default_rng([self._config.seed, _RNG_STREAM, step])
        selection, capacity = self._select_examples(step), self._triplet_capacity
        sampled_triplets = [
            rng.permutation(stage.dataset.triplets[index])[:capacity] for stage, index in selection
        ]
        # The padding repeats valid triplets, so it adds no prompts.
        triplets = np.array([np.resize(rows, (capacity, rows.shape[1])) for rows in sampled_triplets])

        group_ids, group_positions = np.unique(
            1 + 2 * triplets[..., CLASS_COLUMNS] + [0, 1], return_inverse=True
        )
        prompts = self._prompt_groups[np.append(0, group_ids)]
        chunks, prompt_indices = pack_texts(
            prompts.reshape(-1, prompts.shape[2]), self._text_config, self._chunk_length
        )
        prompt_indices = prompt_indices.reshape(prompts.shape[:2])
        examples = [
            _build_example(
                stage,
                example_index,
                triplets[row],
                triplet_count=len(sampled_triplets[row]),
                global_prompt_indices=prompt_indices[0],
                local_prompt_indices=prompt_indices[1 + group_positions[row]],
            )
            for row, (stage, example_index) in enumerate(selection)
        ]

        shape = self._microbatch_count, self._chunks_per_microbatch
        chunks = jax.tree.map(
            lambda array: array.reshape(*shape, *array.shape[1:]).swapaxes(0, 1),
            chunks.pad_chunks(math.prod(shape)),
        )
        return DpaBatch(stack_trees(examples), chunks)

    def _select_examples(self, step: int) -> Sequence[tuple[StageData, int]]:
        """Returns the stage and the index of each example in the batch of `step`."""
        config, batch_size = self._config, self._config.batch_size

        def select_stage_examples(
            stage: StageData, offset: int, example_count: int
        ) -> list[tuple[StageData, int]]:
            indices = get_epoch_indices(
                config.seed, len(stage.dataset.global_rows), range(offset, offset + example_count)
            )
            return [(stage, index) for index in indices]

        if self._text_data is None or step < config.steps:
            return select_stage_examples(self._image_data, step * batch_size, batch_size)
        stage_step = step - config.steps
        image_fraction = config.text.image_share
        image_count = round(image_fraction * batch_size)
        text_count = batch_size - image_count
        return [
            *select_stage_examples(
                self._image_data, config.steps * batch_size + stage_step * image_count, image_count
            ),
            *select_stage_examples(self._text_data, stage_step * text_count, text_count),
        ]

    def _plan_packing(self, prompts: Int[np.ndarray, "prompts tokens"]) -> tuple[int, int, int]:
        """Returns the chunks per microbatch, the microbatch count and the chunk length that fit any batch."""

        def count_chunks(chunk_length: int) -> int:
            chunks, _ = pack_texts(prompts, self._text_config, chunk_length)
            return len(chunks.ids)

        # A batch's chunk count has two upper bounds: `total_chunk_count`, which holds all `prompts`, and the
        # number of chunks that `max_prompt_count` prompts need if they share no prefix.
        total_chunk_count = count_chunks(CHUNK_TOKENS)
        if self._text_config.causal:
            max_prompt_length = int((prompts != NO_TOKEN).sum(axis=1).max())
        else:
            max_prompt_length = self._text_config.max_length
        max_group_count = 1 + 2 * self._config.batch_size * self._triplet_capacity
        max_prompt_count = max_group_count * self._prompt_groups.shape[1]
        prompts_per_chunk = max(CHUNK_TOKENS // max_prompt_length, 1)
        chunk_count = min(total_chunk_count, math.ceil(max_prompt_count / prompts_per_chunk))

        device_count = jax.device_count()
        chunks_per_device = min(math.ceil(chunk_count / device_count), 2 * get_chunk_batch_size())
        chunks_per_microbatch = device_count * chunks_per_device
        chunk_length = CHUNK_TOKENS
        if total_chunk_count <= chunks_per_microbatch:  # For a small vocabulary, shorten the chunks.
            lengths = range(_CHUNK_LENGTH_MULTIPLE, CHUNK_TOKENS + 1, _CHUNK_LENGTH_MULTIPLE)
            chunk_length = next(length for length in lengths if count_chunks(length) <= chunks_per_microbatch)
        return chunks_per_microbatch, math.ceil(chunk_count / chunks_per_microbatch), chunk_length


def _build_example(
    stage: StageData,
    example_index: int,
    triplets: Int[np.ndarray, "triplets 5"],
    triplet_count: int,
    global_prompt_indices: Int[np.ndarray, "predicates"],
    local_prompt_indices: Int[np.ndarray, "triplets 2 predicates"],
) -> DpaExample:
    """Builds one example from its padded `triplets`, of which the first `triplet_count` are valid."""
    dataset = stage.dataset
    # The global labels come from all triplets of the example, not only the sampled ones.
    positive_mask = np.zeros_like(stage.candidate_mask)
    positive_mask[dataset.triplets[example_index][:, PREDICATE_COLUMN]] = True
    labels = np.where(np.arange(len(triplets)) < triplet_count, triplets[:, PREDICATE_COLUMN], PADDING)
    arrays: dict[str, Any] = {
        "global_embedding": dataset.embeddings[dataset.global_rows[example_index]],
        "local_embeddings": dataset.embeddings[triplets[:, EMBEDDING_COLUMNS]],
        "labels": labels.astype(np.int32),
        "positive_mask": positive_mask,
        "candidate_mask": stage.candidate_mask,
        "global_prompt_indices": global_prompt_indices,
        "local_prompt_indices": local_prompt_indices,
    }
    return DpaExample(**arrays)
