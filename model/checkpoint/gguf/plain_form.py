"""A header without the tensors that serving never reads, and with those apart that the converter has joined."""

import re

import numpy as np

from ...errors import StartupError
from .header import MAX_ENTRIES, Header, StoredTensor
from .metadata import Metadata, shown

Tensors = dict[str, StoredTensor]

PREDICTION_LAYERS = "nextn_predict_layers"
IN_LAYER = re.compile(r"blk\.([0-9]{1,6})\.")
KEYS_AND_VALUES = re.compile(r"blk\.([0-9]{1,6})\.attn_(k|v|k_norm)\.")
# Each one's two parts, and the key that counts the outputs of the second.
JOINED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight", "ssm.inner_size"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight", "ssm.time_step_rank"),
}


def in_plain_form(header: Header, architecture: str) -> Header:
    header = without_prediction_layers(header, architecture)
    keys = header.metadata.under(architecture)
    tensors = without_shared_keys(header.tensors, keys)
    return Header(header.metadata, with_projections_apart(tensors, keys))


def without_prediction_layers(header: Header, architecture: str) -> Header:
    """Those guess the tokens after the next, and a file counts them among its layers."""
    keys = header.metadata.under(architecture)
    if PREDICTION_LAYERS not in keys:
        return header
    num_stored = keys.integer("block_count", least=1, most=MAX_ENTRIES)
    num_layers = num_stored - keys.integer(PREDICTION_LAYERS, most=num_stored - 1)
    values = keys.values | {f"{keys.prefix}block_count": num_layers}
    del values[keys.prefix + PREDICTION_LAYERS]
    for key, value in values.items():
        if key.startswith(keys.prefix) and isinstance(value, np.ndarray) and len(value) == num_stored:
            values[key] = value[:num_layers]
    return Header(Metadata(keys.path, values), without(header.tensors, IN_LAYER, range(num_layers, num_stored)))


def without_shared_keys(tensors: Tensors, keys: Metadata) -> Tensors:
    """Gemma 4's checkpoints may keep the weights for keys and values of layers that use an earlier layer's."""
    if "attention.shared_kv_layers" not in keys:
        return tensors
    num_layers = keys.integer("block_count", least=1, most=MAX_ENTRIES)
    num_shared = keys.integer("attention.shared_kv_layers", most=num_layers - 1)
    return without(tensors, KEYS_AND_VALUES, range(num_layers - num_shared, num_layers))


def without(tensors: Tensors, names: re.Pattern[str], layers: range) -> Tensors:
    """`names` captures a layer's number."""
    unread = {name for name in tensors if (found := names.match(name)) and int(found[1]) in layers}
    return {name: tensor for name, tensor in tensors.items() if name not in unread}


def with_projections_apart(tensors: Tensors, keys: Metadata) -> Tensors:
    """Newer files of Qwen3.5 have one matrix for two projections of the same input."""
    apart = {}
    for name, tensor in tensors.items():
        suffix = name.split(".", 2)[-1]
        if suffix not in JOINED:
            apart[name] = tensor
            continue
        first, second, key = JOINED[suffix]
        second_width = keys.integer(key, least=1, most=2**31)
        if second_width >= tensor.num_rows:
            raise StartupError(f"{keys.path} is damaged: tensor {shown(name)} is too small for {keys.prefix}{key}")
        border = tensor.num_rows - second_width
        layer = name.removesuffix(suffix)
        apart[layer + first] = tensor.rows(0, border)
        apart[layer + second] = tensor.rows(border, tensor.num_rows)
    return apart
