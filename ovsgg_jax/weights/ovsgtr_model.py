"""A stored OvSGTR or standalone Grounding DINO.

It is defined here, not in methods/ovsgtr, because the checkpoint converters and the Grounding DINO
detector use it too.

The edge head is OvSGTR's relation classifier.
"""

import dataclasses
from importlib.resources import files
from pathlib import Path
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from pydantic import PositiveInt
from tokenizers import BertWordPieceTokenizer, Tokenizer

from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES
from ovsgg_jax.models.inputs import Prompt
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTR, OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.models.prompts import encode_prompt
from ovsgg_jax.weights.read_errors import report_read_errors
from ovsgg_jax.weights.stored_model import NOT_STORED, StoredModel, store_as
from ovsgg_jax.weights.variants import describe_variant

_TOKENIZER_FILE = "tokenizer.json"


def load_bert_tokenizer() -> Tokenizer:
    """Returns the tokenizer of bert-base-uncased, built from the packaged copy of its vocabulary."""
    vocabulary = files("ovsgg_jax.weights") / "bert_vocabulary.txt"
    return Tokenizer.from_str(BertWordPieceTokenizer(str(vocabulary), lowercase=True).to_str())


@dataclasses.dataclass(frozen=True)
class OvSGTRModel(StoredModel):
    """An OvSGTR, or a standalone Grounding DINO if `params` has no edge head.

    Attributes:
        objects: The default object classes. A closed-set edge head supports only these, in this order.
        predicates: The default predicates, with the same restriction.
        tokenizer: BERT's tokenizer.
        short_side: The length in pixels that an image's short side is resized to.
        long_side: The maximum length of the resized long side, which takes precedence over `short_side`.
        novel: The objects and predicates that training held out, if known.
        trained_predicates: The predicates of this and earlier training stages, most frequent first, if known.
    """

    kind = "ovsgtr"
    description = "an OvSGTR"

    config: OvSGTRConfig
    objects: tuple[str, ...] = VG150_OBJECTS
    predicates: tuple[str, ...] = VG150_PREDICATES
    tokenizer: Tokenizer = dataclasses.field(default_factory=load_bert_tokenizer, metadata=NOT_STORED)
    short_side: PositiveInt = 800
    long_side: PositiveInt = 1333
    novel: tuple[str, ...] = ()
    # Its key in ovsgg.json is fixed by the file format.
    trained_predicates: tuple[str, ...] = dataclasses.field(default=(), metadata=store_as("repertoire"))

    def build_prompt(
        self, objects: tuple[str, ...], predicates: tuple[str, ...], dtype: DTypeLike = jnp.float32
    ) -> Prompt:
        """Encodes `objects` and `predicates` with BERT, computing in `dtype`."""
        network = OvSGTR(self.config, dtype)
        return encode_prompt(
            network, self.params, self.tokenizer, objects, predicates, self.objects, self.predicates
        )

    def get_param_shapes(self) -> Params:
        return get_ovsgtr_shapes(self.config)

    def write_extra_files(self, directory: Path) -> None:
        (directory / _TOKENIZER_FILE).write_text(self.tokenizer.to_str(), encoding="utf-8")

    @classmethod
    def read_extra_files(cls, directory: Path) -> dict[str, Any]:
        with report_read_errors(directory / _TOKENIZER_FILE) as path:
            return {"tokenizer": Tokenizer.from_file(str(path))}

    @property
    def predicts_relations(self) -> bool:
        return "edge_head" in self.params

    def describe_variant(self) -> str:
        return describe_variant(self.config)
