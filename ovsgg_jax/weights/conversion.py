"""Strict conversion of a PyTorch state dict into Flax parameters, driven by a key map.

A key map gives the source tensors of each parameter. The `map_*` functions build one for a kind of layer:
`target` is the layer's Flax path, joined by "/", and `source` is its PyTorch name, joined by ".".
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from ovsgg_jax.errors import InputError
from ovsgg_jax.models.layers import Params

StateDict = Mapping[str, np.ndarray]
_MAX_REPORTED_KEYS = 8


class TensorSource(NamedTuple):
    """The source of one parameter.

    Attributes:
        keys: Keys of the state dict. For a parameter that is stacked over layers, `{}` is the layer index.
        transform: Maps the tensors under `keys` to the parameter.
    """

    keys: tuple[str, ...]
    transform: Callable[..., np.ndarray] = np.asarray


KeyMap = dict[str, TensorSource]


def map_tensor(target: str, source: str) -> KeyMap:
    """Maps the tensor `source` to the parameter `target` unchanged."""
    return {target: TensorSource((source,))}


def map_norm(target: str, source: str) -> KeyMap:
    """Maps the scale and the bias of the normalization layer `source` to `target`."""
    return map_tensor(f"{target}/scale", f"{source}.weight") | map_tensor(f"{target}/bias", f"{source}.bias")


def map_dense(target: str, source: str, transform: Callable[..., np.ndarray] = np.transpose) -> KeyMap:
    """Maps the linear layer `source` to `target`. `transform` converts its weight to a kernel."""
    kernel = {f"{target}/kernel": TensorSource((f"{source}.weight",), transform)}
    return kernel | map_tensor(f"{target}/bias", f"{source}.bias")


def map_convolution(target: str, source: str) -> KeyMap:
    """Maps the 2D convolution `source` to the `nn.Conv` `target`."""
    return map_dense(target, source, lambda weight: weight.transpose(2, 3, 1, 0))


def map_patch_convolution(target: str, source: str) -> KeyMap:
    """Maps the convolution `source`, whose stride equals its kernel size, to the dense layer `target`."""
    return map_dense(target, source, lambda weight: weight.transpose(2, 3, 1, 0).reshape(-1, len(weight)))


def map_mlp(target: str, *sources: str) -> KeyMap:
    """Maps the linear layers `sources`, in order, to the `Mlp` `target`."""
    return merge_key_maps(
        *(map_dense(f"{target}/layer_{index}", source) for index, source in enumerate(sources))
    )


def map_numbered_mlp(target: str, source: str, num_layers: int) -> KeyMap:
    """Maps the `num_layers` linear layers in `source.layers` to the `Mlp` `target`."""
    return map_mlp(target, *(f"{source}.layers.{index}" for index in range(num_layers)))


def map_packed_attention(target: str, source: str) -> KeyMap:
    """Maps the `torch.nn.MultiheadAttention` `source`, with its packed input projection, to `target`."""

    def select_projection(index: int, key: str) -> TensorSource:
        return TensorSource((f"{source}.{key}",), lambda packed: np.split(packed, 3)[index].T)

    return map_dense(f"{target}/out", f"{source}.out_proj") | {
        f"{target}/{projection}/{param_name}": select_projection(index, key)
        for index, projection in enumerate(("query", "key", "value"))
        for param_name, key in (("kernel", "in_proj_weight"), ("bias", "in_proj_bias"))
    }


def merge_key_maps(*key_maps: KeyMap) -> KeyMap:
    """Returns the union of `key_maps`."""
    return {target: source for key_map in key_maps for target, source in key_map.items()}


def convert_state_dict(
    state_dict: StateDict,
    key_map: KeyMap,
    shapes: Params,
    ignored_pattern: str,
    source_name: str,
    *,
    copy: bool = True,
) -> Params:
    """Builds float32 parameters from a state dict.

    Args:
        state_dict: The source tensors.
        key_map: Must cover every parameter in `shapes`. Its other entries are unused.
        shapes: The shape of each parameter to build.
        ignored_pattern: A regular expression for the keys of `state_dict` that may remain unused.
        source_name: Identifies the checkpoint in error messages.
        copy: If false, a parameter may be a non-contiguous view of a tensor in `state_dict`.

    Raises:
        InputError: If tensors are missing or unexpected, or have the wrong shape. One message lists them all.
    """
    params, used_keys = {}, set()
    missing_keys: list[str] = []
    wrong_shape_keys: list[str] = []
    for target, expected in flatten_dict(shapes, sep="/").items():
        source = key_map[target]
        is_stacked = "{}" in source.keys[0]
        layer_shape = expected.shape[1:] if is_stacked else expected.shape
        layer_count, layers = expected.shape[0] if is_stacked else 1, []
        for layer in range(layer_count):
            keys = [key.format(layer) for key in source.keys]
            used_keys.update(keys)
            if absent_keys := [key for key in keys if key not in state_dict]:
                missing_keys += absent_keys
                continue
            tensor = _transform_tensors(source, [state_dict[key] for key in keys], layer_shape)
            if tensor is None:
                wrong_shape_keys += [f"{key} {list(state_dict[key].shape)}" for key in keys]
            else:
                layers.append(tensor)
        if is_stacked:
            params[target] = np.array(layers, np.float32, order="C").reshape(-1, *layer_shape)
        elif layers:
            params[target] = np.array(layers[0], np.float32, copy=copy or None, order="C" if copy else "K")

    unexpected_keys = [
        key for key in state_dict if key not in used_keys and not re.fullmatch(ignored_pattern, key)
    ]
    errors = {
        "missing": missing_keys,
        "unexpected": unexpected_keys,
        "with the wrong shape": wrong_shape_keys,
    }
    if lines := [_format_key_errors(kind, keys) for kind, keys in errors.items() if keys]:
        raise InputError("\n".join([f"the tensors in {source_name} do not match the model:", *lines]))
    return unflatten_dict(params, sep="/")


def _transform_tensors(
    source: TensorSource, tensors: list[np.ndarray], expected_shape: tuple[int, ...]
) -> np.ndarray | None:
    """Returns None unless `tensors` transform into an array of `expected_shape`."""
    try:
        value = source.transform(*tensors)
    except ValueError:
        return None
    return value if value.shape == expected_shape else None


def _format_key_errors(kind: str, keys: list[str]) -> str:
    keys = list(dict.fromkeys(keys))
    suffix = f" and {len(keys) - _MAX_REPORTED_KEYS} more" if len(keys) > _MAX_REPORTED_KEYS else ""
    return f"  {len(keys)} {kind}: {', '.join(keys[:_MAX_REPORTED_KEYS])}{suffix}"
