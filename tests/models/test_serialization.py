"""The serialized names are part of the storage format, so these expected values must never change.

`STORED_REPRS` uses those names. Each config class maps its descriptive field names to them with
`serialize_as`, and documents the fields.
"""

import json

import pydantic
import pytest

from ovsgg_jax.methods.dpa.network import DualPromptConfig
from ovsgg_jax.methods.layout.network import LayoutConfig
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorerConfig
from ovsgg_jax.models.edge_head import EdgeConfig
from ovsgg_jax.models.ovsgtr import OvSGTRConfig

STORED_REPRS = {
    OvSGTRConfig(): (
        "OvSGTRConfig(swin=SwinConfig(width=96, depths=(2, 2, 6, 2), heads=(3, 6, 12, 24), window=7), "
        "bert=BertConfig(vocabulary=30522, positions=512, width=768, hidden=3072, heads=12, layers=12), "
        "detector=DetectorConfig(width=256, hidden=2048, heads=8, points=4, norm_groups=32, "
        "encoder_layers=6, decoder_layers=6, queries=900, relation_queries=1, fusion_drop_rate=0.1, "
        "logit_epsilon=0.001), edges=EdgeConfig(kind='text', hidden=2048, objects=150, predicates=50))"
    ),
    DualPromptConfig(2, 3, LayoutConfig()): (
        "DualPromptConfig(length=2, width=3, layout=LayoutConfig(text_width=512, name_width=64, hidden=256, "
        "layers=2, code_width=64, known=1, rivals=1))"
    ),
    EdgeScorerConfig(
        1, 2, 3, 4, 5
    ): "EdgeScorerConfig(image_width=1, text_width=2, name_width=3, width=4, hidden=5)",
}


@pytest.mark.parametrize("config", STORED_REPRS, ids=lambda config: type(config).__name__)
def test_config_keeps_repr_and_round_trips_through_json(config):
    adapter = pydantic.TypeAdapter(type(config))
    assert repr(config) == STORED_REPRS[config]
    assert adapter.validate_json(adapter.dump_json(config)) == config


def test_config_json_uses_only_serialized_names():
    adapter = pydantic.TypeAdapter(EdgeConfig)
    assert list(json.loads(adapter.dump_json(EdgeConfig()))) == ["kind", "hidden", "objects", "predicates"]
    with pytest.raises(pydantic.ValidationError, match="unknown_key"):
        adapter.validate_json('{"unknown_key": 1}')
