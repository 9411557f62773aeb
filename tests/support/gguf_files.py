"""Tiny models as GGUF files, laid out as llama.cpp's converter does. The gguf package names and writes everything."""

import json
import math
import re
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from support.families import byte_level
from support.models import ENCODERS, TINY, VOCAB, scratch, tiny

Type = gguf.GGMLQuantizationType
Arch = gguf.MODEL_ARCH
Kind = gguf.TokenType

ARCHITECTURES = {
    "bert": Arch.BERT,
    "cohere": Arch.COMMAND_R,
    "gemma2": Arch.GEMMA2,
    "gemma3_text": Arch.GEMMA3,
    "gemma4_text": Arch.GEMMA4,
    "gemma4_unified_text": Arch.GEMMA4,
    "gpt2": Arch.GPT2,
    "gpt_bigcode": Arch.STARCODER,
    "gpt_neox": Arch.GPTNEOX,
    "gpt_oss": Arch.GPT_OSS,
    "granite": Arch.GRANITE,
    "lfm2": Arch.LFM2,
    "lfm2_moe": Arch.LFM2MOE,
    "llama": Arch.LLAMA,
    "ministral3": Arch.MISTRAL3,
    "mistral": Arch.LLAMA,
    "mixtral": Arch.LLAMA,
    "olmo2": Arch.OLMO2,
    "olmo3": Arch.OLMO2,
    "phi3": Arch.PHI3,
    "qwen2": Arch.QWEN2,
    "qwen2_moe": Arch.QWEN2MOE,
    "qwen3": Arch.QWEN3,
    "qwen3_5_moe_text": Arch.QWEN35MOE,
    "qwen3_5_text": Arch.QWEN35,
    "qwen3_moe": Arch.QWEN3MOE,
    "qwen3_next": Arch.QWEN3NEXT,
    "qwen3_vl_moe_text": Arch.QWEN3VLMOE,
    "qwen3_vl_text": Arch.QWEN3VL,
    "smollm3": Arch.SMOLLM3,
    "t5": Arch.T5,
}
INTERLEAVED = (Arch.LLAMA, Arch.GRANITE, Arch.SMOLLM3, Arch.MISTRAL3)  # in their queries and keys
WITH_DELTA_RULE = (Arch.QWEN35, Arch.QWEN35MOE, Arch.QWEN3NEXT)
ZERO_CENTERED = (Arch.GEMMA2, Arch.GEMMA3, *WITH_DELTA_RULE)  # in their norms
NOT_TEXT = ("pooler.", "model.visual.", "model.vision_tower.", "model.multi_modal_projector.")
# What the converter renames before it looks a tensor up.
RENAMED = {
    "language_model.": "",
    ".sinks": ".sinks.weight",
    ".dt_bias": ".dt_proj.bias",
    ".expert_bias": ".expert_bias.bias",
    ".layer_scalar": ".layer_scalar.weight",
    ".router.scale": ".router.proj.scale",
    ".router.per_expert_scale": ".experts.down_proj.scale",
}
# From a config's attributes to a file's keys. A later one wins.
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "num_decoder_layers": "decoder_block_count",
    "intermediate_size": "feed_forward_length",
    "d_ff": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "layer_norm_epsilon": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "num_dense_layers": "leading_dense_block_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "logit_scale": "logit_scale",
    "use_parallel_residual": "use_parallel_residual",
    "relative_attention_num_buckets": "attention.relative_buckets_count",
    "decoder_start_token_id": "decoder_start_token_id",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "conv_L_cache": "shortconv.l_cache",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
# Where a tiny model has a setting that a file cannot record, it takes what llama.cpp assumes.
ASSUMED = {
    "cohere-qk-norm": {"tie_word_embeddings": True},
    "gemma2": {"query_pre_attn_scalar": 20},
    "gemma3": {"query_pre_attn_scalar": 20, "num_hidden_layers": 7, "layer_types": None},
    "lfm2": {"conv_bias": False},
    "lfm2-moe": {"routed_scaling_factor": 1.0},
    "qwen2": {"use_sliding_window": False},
    "qwen2-moe": {"use_sliding_window": False},
    "qwen3-moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3-next": {"mlp_only_layers": []},
    "smollm3": {"use_sliding_window": False, "sliding_window": None},
    "t5": {"relative_attention_max_distance": 128},
}


@dataclass(frozen=True)
class Contents:
    keys: dict
    tensors: dict  # arrays of floats, or pairs of raw rows and their type

    def changed(self, keys=(), tensors=()):
        """None removes a key or a tensor."""
        merged = [self.keys | dict(keys), self.tensors | dict(tensors)]
        return Contents(*({name: value for name, value in each.items() if value is not None} for each in merged))

    def quantized(self, kind):
        matrices = {name: values for name, values in self.tensors.items() if is_matrix(name, values)}
        packed = {name: (gguf.quantize(values, kind), kind) for name, values in matrices.items()}
        return replace(self, tensors=self.tensors | packed)

    def dequantized(self):
        packed = {name: pair for name, pair in self.tensors.items() if isinstance(pair, tuple)}
        return replace(self, tensors=self.tensors | {name: gguf.dequantize(*pair) for name, pair in packed.items()})

    def write(self, path, **options):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"], **options)
        for key, value in self.keys.items():
            if key != "general.architecture":
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else kind)
        for name, values in self.tensors.items():
            rows, kind = values if isinstance(values, tuple) else (values, None)
            writer.add_tensor(name, rows, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path


def is_matrix(name, values):
    return values.ndim > 1 and not name.endswith(("conv.weight", "conv1d.weight"))


@cache
def original(name, **changes):
    """The folder of the tiny model, with only settings that a file can record."""
    table = ENCODERS if name in ENCODERS else TINY
    model_type, settings, *rest = table[name]
    changes = ASSUMED.get(name, {}) | changes
    if not changes:
        return tiny(name)
    own_name = f"{name}-for-gguf-{abs(hash(str(changes)))}"
    with mock.patch.dict(table, {own_name: (model_type, settings | changes, *rest)}):
        return tiny(own_name)


@cache
def converted(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    config = getattr(config, "text_config", config)
    architecture = ARCHITECTURES[config.model_type]
    prefix = gguf.MODEL_ARCH_NAMES[architecture]
    own_keys = {}
    if architecture == Arch.GEMMA4:
        own_keys = gemma4_keys(config)
        config = config.per_layer_config[-1]  # the usual keys are those of the full layers
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope_keys, rope_tensors = rope_of(config, head_size)
    keys = {f"{prefix}.{key}": value for key, value in (keys_of(config, head_size) | rope_keys | own_keys).items()}
    keys = {"general.architecture": prefix} | keys | vocabulary_keys(byte_level(), "gpt2", pre="gpt-2", size=VOCAB)
    return Contents(keys, tensors_of(folder, config, architecture, head_size) | rope_tensors)


def keys_of(config, head_size):
    keys = {"context_length": 512, "feed_forward_length": 4 * config.hidden_size}
    keys |= {key: getattr(config, name) for name, key in KEYS.items() if getattr(config, name, None) is not None}
    keys |= {"attention.key_length": head_size, "attention.value_length": head_size}
    if config.model_type == "olmo3":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
    if config.model_type == "smollm3":
        keys["attention.rope_pattern"] = [bool(has_rope) for has_rope in config.no_rope_layers]
    if ARCHITECTURES[config.model_type] in WITH_DELTA_RULE:
        keys |= delta_rule_keys(config)
    if config.model_type.startswith("lfm2"):
        keys |= lfm2_keys(config)
    if config.model_type == "t5":
        keys["attention.layer_norm_rms_epsilon"] = config.layer_norm_epsilon
    if config.model_type == "bert":
        keys |= {"attention.causal": False, "pooling_type": int(gguf.PoolingType.MEAN)}
    return keys


def delta_rule_keys(config):
    return {
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
        "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
        "full_attention_interval": 4,
    }


def lfm2_keys(config):
    kv_heads = [0 if kind == "conv" else config.num_key_value_heads for kind in config.layer_types]
    keys = {"attention.head_count_kv": kv_heads}
    if config.model_type == "lfm2_moe":
        keys["expert_gating_func"] = int(gguf.ExpertGatingFuncType.SIGMOID)
    return keys


def gemma4_keys(config):
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    sliding_size = layers[config.layer_types.index("sliding_attention")].head_dim
    return {
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "attention.key_length_swa": sliding_size,
        "attention.value_length_swa": sliding_size,
        "rope.dimension_count_swa": sliding_size,
    }


def rope_of(config, head_size):
    by_kind = getattr(config, "rope_parameters", None)
    if not by_kind:
        return {}, {}
    rope = by_kind.get("full_attention", by_kind)
    width = int(head_size * rope.get("partial_rotary_factor", 1))
    keys, tensors = {"rope.freq_base": float(rope["rope_theta"]), "rope.dimension_count": width}, {}
    if "sliding_attention" in by_kind:
        keys["rope.freq_base_swa"] = float(by_kind["sliding_attention"]["rope_theta"])
    kind, trained = rope["rope_type"], rope.get("original_max_position_embeddings")
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = trained
    if "truncate" in rope:
        keys["rope.scaling.yarn_truncate"] = rope["truncate"]
    if kind == "proportional":
        keys["rope.dimension_count"] = head_size
        tensors["rope_freqs.weight"] = np.float32([1 if pair < width // 2 else 1e30 for pair in range(head_size // 2)])
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if "mrope_section" in rope:
        keys |= {"rope.dimension_sections": [*rope["mrope_section"], 0], "n_deepstack_layers": 1}
    if kind == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / trained, trained))
        tensors = {f"rope_factors_{each}.weight": np.float32(rope[f"{each}_factor"]) for each in ("short", "long")}
    if kind == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS[kind](config)
        tensors["rope_freqs.weight"] = (rope["rope_theta"] ** -(torch.arange(0, width, 2) / width) / scaled).numpy()
    return keys, tensors


def tensors_of(folder, config, architecture, head_size):
    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    stored = with_stacked_experts(stored, joins_gates_and_ups=architecture == Arch.GEMMA4)
    if architecture in WITH_DELTA_RULE:
        stored = with_delta_rule_converted(stored, config)
    tensors = {}
    for name, tensor in sorted(stored.items()):
        if name.startswith(NOT_TEXT):
            continue
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            tensor = tensor.squeeze(1)
        if architecture in INTERLEAVED and re.search(r"\.[qk]_proj\.", name):
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        if architecture == Arch.GPTNEOX and "query_key_value" in name:
            tensor = tensor.unflatten(0, (-1, 3, head_size)).transpose(0, 1).flatten(0, 2)
        if architecture == Arch.GPT2 and ".c_" in name:
            tensor = tensor.t()
        if architecture in ZERO_CENTERED and name.endswith("norm.weight") and "linear_attn" not in name:
            tensor = tensor + 1
        tensors[names.get_name(name, (".weight", ".bias", ".scale"))] = tensor.contiguous().numpy()
    return tensors


def with_delta_rule_converted(stored, config):
    num_key_heads = config.linear_num_key_heads
    key_size = config.linear_key_head_dim
    heads_each = config.linear_num_value_heads // num_key_heads
    values_each = heads_each * config.linear_value_head_dim

    def tiled(tensor, dim=0):
        """From each key head's value heads side by side, to the first of each, then the second of each, and so on."""
        return tensor.unflatten(dim, (num_key_heads, heads_each, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)

    tensors = dict(stored)
    for name, tensor in stored.items():
        part = name.partition(".linear_attn.")[2].removesuffix(".weight")
        if part == "A_log":
            tensor = tensors[name] = -tensor.exp()
        if part == "in_proj_qkvz":
            by_head = tensors.pop(name).unflatten(0, (num_key_heads, -1))
            *qkv, z = (each.flatten(0, 1) for each in by_head.split([key_size, key_size, values_each, values_each], 1))
            tensors |= {name.replace("qkvz", "qkv"): torch.cat(qkv), name.replace("qkvz", "z"): z}
        if config.model_type == "qwen3_next":
            continue
        if part in ("in_proj_qkv", "conv1d"):
            values_start = 2 * num_key_heads * key_size
            tensors[name] = torch.cat([tensor[:values_start], tiled(tensor[values_start:])])
        if part in ("in_proj_z", "in_proj_b", "in_proj_a", "A_log", "dt_bias"):
            tensors[name] = tiled(tensor)
        if part == "out_proj":
            tensors[name] = tiled(tensor, dim=1)
    return tensors


def gates_apart_from_ups(stored, experts):
    """For experts that are stacked already, as Qwen3-VL's and gpt-oss's are."""
    both = stored[f"{experts}.gate_up_proj"]
    downs = stored[f"{experts}.down_proj"]
    biases = stored.get(f"{experts}.gate_up_proj_bias")
    if biases is None:
        gates, ups = both.chunk(2, dim=1)
        parts = {"gate_proj.weight": gates, "up_proj.weight": ups, "down_proj.weight": downs}
    else:  # gpt-oss's are transposed, and its gates and ups take turns
        parts = {
            "gate_proj.weight": both.mT[:, ::2],
            "gate_proj.bias": biases[:, ::2],
            "up_proj.weight": both.mT[:, 1::2],
            "up_proj.bias": biases[:, 1::2],
            "down_proj.weight": downs.mT,
            "down_proj.bias": stored[f"{experts}.down_proj_bias"],
        }
    return {f"{experts}.{part}": tensor for part, tensor in parts.items()}


def with_stacked_experts(stored, joins_gates_and_ups):
    tensors = {name: tensor for name, tensor in stored.items() if ".experts." not in name}
    count = len({name.split(".experts.")[1].split(".")[0] for name in stored.keys() - tensors.keys()})
    for name in stored:
        if joins_gates_and_ups and name.endswith((".experts.gate_up_proj", ".experts.down_proj")):
            tensors[f"{name}.weight"] = stored[name]
        elif name.endswith(".experts.down_proj"):
            tensors |= gates_apart_from_ups(stored, name.removesuffix(".down_proj"))
        if ".experts.0." in name:
            stack = torch.stack([stored[name.replace(".experts.0.", f".experts.{each}.")] for each in range(count)])
            name = re.sub(r"model\.(.*)\.(block_sparse_moe|feed_forward)", r"\1.feed_forward", name)
            tensors[name.replace(".experts.0.", ".experts.")] = stack
    return tensors


def vocabulary_keys(library, model, size=0, **more):
    """For a tokenizers library's Tokenizer, padded to `size`. `more` has other keys under tokenizer.ggml."""
    spec = json.loads(library.to_str())
    texts = [library.id_to_token(token) for token in range(library.get_vocab_size())]
    kinds = [Kind.BYTE if re.fullmatch("<0x..>", text) else Kind.NORMAL for text in texts]
    for token in spec["added_tokens"]:
        kinds[token["id"]] = Kind.CONTROL if token["special"] else Kind.USER_DEFINED
    keys = {"model": model}
    if model == "gpt2":
        keys["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        if not keys["merges"]:  # the package writes no empty array
            keys["merges"] = ["q z"]
            texts.append("qz")
            kinds.append(Kind.NORMAL)
    if model == "gemma4":
        keys["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
        keys["scores"] = [-1000.0] * len(texts)
    if model == "llama":
        keys["scores"] = [-float(token) for token in range(len(texts))]
    if model == "t5":
        keys["scores"] = [score for _, score in spec["model"]["vocab"]]
    if model == "bert":
        marked = [text[2:] if text.startswith("##") else f"▁{text}" for text in texts]
        texts = [text if kind == Kind.CONTROL else mark for text, mark, kind in zip(texts, marked, kinds, strict=True)]
    padding = range(len(texts), size)
    keys["tokens"] = texts + [f"[PAD{token}]" for token in padding]
    keys["token_type"] = [int(kind) for kind in kinds + [Kind.UNUSED] * len(padding)]
    if "</s>" in texts:
        keys["eos_token_id"] = texts.index("</s>")
    if "<s>" in texts:
        keys["bos_token_id"] = texts.index("<s>")
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}


def tiny_gguf(name="llama2", **changes):
    return converted(original(name, **changes))


def with_vocabulary(contents, keys):
    others = {key: value for key, value in contents.keys.items() if not key.startswith("tokenizer.ggml.")}
    return replace(contents, keys=others | keys)


def quantized_gguf(name, kind):
    """Its sizes are whole panels, so that the CPU keeps every weight's codes."""
    contents = tiny_gguf(name, hidden_size=192, intermediate_size=160)
    return contents.quantized(Type[kind]).write(Path(scratch().name) / f"{name}-{kind}.gguf")
