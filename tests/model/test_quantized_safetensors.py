"""AWQ, GPTQ, compressed-tensors and FP8: a file's values are read exactly, or it is refused by name."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file

from redpoll.model.architectures.build import build_program
from redpoll.model.checkpoint import safetensors_file
from redpoll.model.checkpoint.config import read_config
from redpoll.model.checkpoint.reader import Checkpoint, RandomCheckpoint
from redpoll.model.errors import StartupError
from support.engines import load, prompt_logprobs
from support.models import edited, oracle, oracle_logprobs, random_tokens, tiny
from support.quantizers import (
    PROJECTIONS,
    Awq,
    BlockFp8,
    ByModule,
    CompressedTensors,
    Gptq,
    calibrate,
    quantized,
    rewrite,
    saved,
)

PROMPT = random_tokens(40)
UP = "model.layers.0.mlp.up_proj"
WIDTH, DEPTH = 300, 100  # more rows than are read at once, and neither fills its last word
PACKED = CompressedTensors("pack-quantized", num_bits=4, group_size=4)
FP8_BLOCKS = BlockFp8(weight_block_size=[4, 2])
INTEGERS = {
    "awq": Awq(),
    "awq, symmetric": Awq(zero_point=False),
    "gptq": Gptq(),
    "gptq, asymmetric": Gptq(sym=False),
    "gptq v2": Gptq(sym=False, checkpoint_format="gptq_v2"),
    "gptq v2, 8 bits": Gptq(bits=8, sym=False, format="gptq_v2"),
    "gptq, 8 bits": Gptq(bits=8),
    "gptq, 3 bits": Gptq(bits=3, sym=False),
    "gptq, 2 bits": Gptq(bits=2, sym=False),
    "gptq, whole rows": Gptq(group_size=-1, desc_act=True),
    "gptq, static groups": Gptq(desc_act=True, static_groups=True),
    "packed": PACKED,
    "packed, asymmetric": CompressedTensors("pack-quantized", num_bits=4, group_size=20, symmetric=False),
    "packed, 8 bits": CompressedTensors("pack-quantized", torch.float16, strategy="channel", symmetric=False),
    "packed, 5 bits": CompressedTensors("pack-quantized", num_bits=5, group_size=-1, symmetric=False),
    "packed, by tensor": CompressedTensors("pack-quantized", num_bits=4, symmetric=False),
    "int8": CompressedTensors("int-quantized", torch.float32, strategy="channel"),
    "int8, by group": CompressedTensors("int-quantized", group_size=20, symmetric=False),
    "int8, by tensor": CompressedTensors("int-quantized", strategy="tensor"),
    "int4 in bytes": CompressedTensors("naive-quantized", num_bits=4, strategy="channel", symmetric=False),
}
OTHERS = {
    "fp8, by tensor": CompressedTensors("float-quantized", type="float"),
    "fp8, by channel": CompressedTensors("float-quantized", type="float", strategy="channel"),
    "fp8, ragged blocks": CompressedTensors(
        "float-quantized", type="float", strategy="block", block_structure=[48, 32]
    ),
    "block fp8": BlockFp8(weight_block_size=[30, 20]),
    "block fp8, powers of two": BlockFp8(weight_block_size=[30, 20], scale_fmt="ue8m0"),
    "block fp8, one block": BlockFp8(weight_block_size=None),
}


def one_matrix(folder, quantizer):
    """A checkpoint of one module, and its values."""
    tensors, values = quantizer(torch.randn(WIDTH, DEPTH, generator=torch.Generator().manual_seed(0)))
    stored = {f"{UP}.{suffix}": tensor for suffix, tensor in tensors.items()}
    saved("llama2", folder, stored, quantization_config=quantizer.settings)
    return values


def weight_in(folder):
    return Checkpoint(folder).matrix(f"{UP}.weight", WIDTH, DEPTH)


def formats(checkpoint):
    """Of each weight's parts, without the scales' dtype, which a config does not give."""
    weights = build_program(checkpoint).weights
    return [[(part.format.bits, part.format.group, part.format.has_offsets) for part in each.parts] for each in weights]


def assert_matches(folder, model):
    found = prompt_logprobs(load(folder, "reference"), PROMPT)
    np.testing.assert_allclose(found, oracle_logprobs(model, PROMPT), atol=3e-4)


@pytest.mark.parametrize("kind", INTEGERS)
def test_integers_stay_quantized_with_their_exact_values(tmp_path, kind):
    values = one_matrix(tmp_path, INTEGERS[kind])
    weight = weight_in(tmp_path)
    assert torch.equal(weight.read(), values)
    [part] = weight.parts
    for start, end in [(0, 64), (37, 38), (61, 195), (289, WIDTH)]:
        rows = part.read(start, end)
        assert torch.equal(rows.dequantize(), values[start:end])
        assert (rows.codes.dtype, rows.scales.dtype) == (torch.uint8, part.format.scale_dtype)
        assert int(rows.codes.max()) < 2**part.format.bits
        assert (rows.offsets is not None) == part.format.has_offsets
        assert all(tensor.is_contiguous() for tensor in rows[1:] if tensor is not None)


@pytest.mark.parametrize("sym", [True, False])
def test_groups_out_of_order_stay_quantized_with_an_order_for_their_inputs(tmp_path, sym):
    values = one_matrix(tmp_path, Gptq(desc_act=True, sym=sym))
    weight = weight_in(tmp_path)
    assert torch.equal(weight.read(), values)
    [part] = weight.parts
    assert torch.equal(part.read(3, 70).dequantize(), values[3:70, weight.input_order])


def test_groups_of_unlike_sizes_are_read_as_floats(tmp_path):
    values = one_matrix(tmp_path, Gptq())
    groups = torch.arange(DEPTH, dtype=torch.int32) // 32
    groups[0] = 1
    rewrite(tmp_path, {f"{UP}.g_idx": groups})
    weight = weight_in(tmp_path)
    assert not weight.parts
    assert torch.equal(weight.read()[:, 1:], values[:, 1:])


@pytest.mark.parametrize("kind", OTHERS)
def test_the_rest_are_read_as_their_exact_floats(tmp_path, kind):
    values = one_matrix(tmp_path, OTHERS[kind])
    weight = weight_in(tmp_path)
    assert not weight.parts
    assert torch.equal(weight.read(), values)


def test_stored_zero_points_win_over_sym(tmp_path):
    values = one_matrix(tmp_path / "a", Gptq(sym=False))
    folder = edited(tmp_path / "a", tmp_path / "b", quantization_config=Gptq(sym=True).settings)
    assert torch.equal(weight_in(folder).read(), values)


def test_fp8_may_have_one_scale_and_no_block_size(tmp_path):
    values = one_matrix(tmp_path / "a", OTHERS["fp8, by tensor"])
    settings = {"quant_method": "fp8", "activation_scheme": "static"}
    assert torch.equal(weight_in(edited(tmp_path / "a", tmp_path / "b", quantization_config=settings)).read(), values)


def test_older_compressed_tensors_may_reorder_their_groups(tmp_path):
    values = one_matrix(tmp_path, PACKED)
    rewrite(tmp_path, {f"{UP}.weight_g_idx": torch.full((DEPTH,), -1, dtype=torch.int32)})
    assert weight_in(tmp_path).parts
    backwards = torch.arange(DEPTH, dtype=torch.int32).flip(0) // 4
    scales = load_file(tmp_path / "model.safetensors")[f"{UP}.weight_scale"]
    rewrite(tmp_path, {f"{UP}.weight_g_idx": backwards, f"{UP}.weight_scale": scales.flip(1)})
    assert torch.equal(weight_in(tmp_path).read(), values)


def test_a_modules_tensors_may_lie_in_different_shards(tmp_path):
    values = one_matrix(tmp_path, Awq())
    tensors = load_file(tmp_path / "model.safetensors")
    for key, tensor in tensors.items():
        save_file({key: tensor}, tmp_path / f"{key}.safetensors")
    (tmp_path / "model.safetensors").unlink()
    index = {"weight_map": {key: f"{key}.safetensors" for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(weight_in(tmp_path).read(), values)


def test_threads_read_rows_without_opening_the_file_for_each(tmp_path, monkeypatch):
    values = one_matrix(tmp_path, Gptq(sym=False))
    [part] = weight_in(tmp_path).parts
    opened, real = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *given: opened.append(given) or real(*given))
    monkeypatch.setattr(safetensors_file, "BYTES_BEFORE_CLOSING", WIDTH * DEPTH // 8)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: part.read(row, row + 1).dequantize(), range(WIDTH)))
    assert torch.equal(torch.cat(rows), values)
    assert 2 < len(opened) < 10  # it is closed now and then, to let go of its pages


@pytest.mark.parametrize(
    ("name", "quantizer", "modules"),
    [
        ("qwen2", Awq(), PROJECTIONS),  # with biases
        ("llama2", Gptq(desc_act=True), PROJECTIONS),
        ("llama2", Gptq(), r".*[qv]_proj"),  # stacked with one that is not quantized
        ("llama2", Gptq(lm_head=True), "lm_head"),
        ("llama3", PACKED, r".*(_proj|embed_tokens)"),  # its head is tied
        ("phi3", Awq(), PROJECTIONS),
        ("gpt2", Gptq(sym=False), PROJECTIONS),
        ("neox", Gptq(), rf"{PROJECTIONS}|embed_out"),
        ("mixtral", Awq(), PROJECTIONS),
        ("mixtral", Gptq(desc_act=True), PROJECTIONS),
        ("qwen2-moe", Gptq(bits=8), rf"{PROJECTIONS}|.*gate"),
        ("qwen3-moe", FP8_BLOCKS, PROJECTIONS),
        ("gemma3-vision", PACKED, PROJECTIONS),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else type(value).__name__,
)
def test_a_model_matches_transformers_on_the_same_values(tmp_path, name, quantizer, modules):
    folder, plain = quantized(name, tmp_path, quantizer, modules)
    assert_matches(folder, oracle(plain))


@pytest.mark.parametrize("quantizer", [Awq(), Gptq(desc_act=True)])
def test_outputs_in_another_order_stay_quantized(tmp_path, quantizer):
    one_matrix(tmp_path, quantizer)
    weight = weight_in(tmp_path)
    indices = [9, 10, 11, 3, 3, 4, weight.width - 1, 0]
    picked = weight.outputs(indices)
    assert [part.format for part in picked.parts] == [weight.parts[0].format]
    assert torch.equal(picked.read(), weight.read()[indices])


def test_a_quantized_head_that_differs_from_the_embeddings_is_not_tied(tmp_path):
    folder, plain = quantized("llama2", tmp_path, Gptq(), "lm_head")
    assert_matches(edited(folder, tmp_path / "tied", tie_word_embeddings=True), oracle(plain))


def test_a_model_saved_by_compressed_tensors_matches_its_own_loading(tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = oracle(tiny("qwen2"))
    groups = {
        "attention": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 4, "symmetric": False}},
        "mlp": {"targets": [r"re:.*mlp\..*_proj"], "weights": {"num_bits": 8, "strategy": "channel"}},
        "one": {"targets": [UP], "weights": {"type": "float", "strategy": "channel"}},
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*o_proj"]))
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            module.weight_scale.data, module.weight_zero_point.data = calibrate(module.weight.data, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_matches(tmp_path, oracle(tmp_path))
    found = formats(Checkpoint(tmp_path))
    assert {bits for parts in found for bits, _, _ in parts} == {4, 8}
    assert formats(RandomCheckpoint(read_config(tmp_path), torch.device("cpu"))) == found


def test_gptq_may_give_modules_their_own_settings(tmp_path):
    dynamic = {r"-:.*o_proj": {}, r"+:.*\.mlp\.": {"bits": 8, "group_size": 16}}
    quantizer = ByModule(Gptq(dynamic=dynamic).settings, {"mlp": Gptq(bits=8, group_size=16), "attn": Gptq()})
    folder, plain = quantized("llama2", tmp_path, quantizer, r".*(?<!o)_proj")
    assert_matches(folder, oracle(plain))
    assert formats(RandomCheckpoint(read_config(folder), torch.device("cpu"))) == formats(Checkpoint(folder))


@pytest.mark.parametrize(
    ("name", "mlp", "down"),
    [("neox", "gpt_neox.layers.1.mlp", "dense_4h_to_h"), ("bigcode", "transformer.h.1.mlp", "c_proj")],
)
def test_awq_divides_an_activation_by_its_scales(tmp_path, name, mlp, down):
    folder, plain = quantized(name, tmp_path, Awq())
    model = oracle(plain)
    scales = torch.linspace(0.5, 2, model.get_submodule(f"{mlp}.{down}").in_features).half()
    rewrite(folder, {f"{mlp}.act.scales": scales})
    model.get_submodule(f"{mlp}.act").register_forward_hook(lambda _module, _inputs, output: output / scales)
    assert_matches(folder, model)


def test_an_adapter_is_merged_and_the_other_weights_stay_quantized(tmp_path):
    folder, plain = quantized("llama2", tmp_path, Gptq())
    settings = peft.LoraConfig(r=4, target_modules=["down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(oracle(plain), settings).eval()
    model.save_pretrained(tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    assert_matches(folder, model)
    assert [len(parts) for parts in formats(Checkpoint(folder))] == [3, 1, 2, 0] * 2 + [0, 0]


@pytest.mark.parametrize("quantizer", [Awq(), Gptq(group_size=-1), Gptq(desc_act=True), PACKED, FP8_BLOCKS])
def test_the_config_alone_tells_which_weights_stay_quantized(tmp_path, quantizer):
    folder, _ = quantized("llama2", tmp_path, quantizer)
    rehearsed = RandomCheckpoint(read_config(folder), torch.device("cpu"))
    assert formats(rehearsed) == formats(Checkpoint(folder))
    assert 0 < rehearsed.matrix(f"{UP}.weight", WIDTH, DEPTH).read().abs().max() < 0.04


def test_a_bfloat16_model_stays_one(tmp_path):
    one_matrix(tmp_path / "a", FP8_BLOCKS)  # whose scales are float32
    folder = edited(tmp_path / "a", tmp_path / "b", drop=["dtype"], torch_dtype="bfloat16")
    assert weight_in(folder).dtype == torch.bfloat16


def test_settings_for_activations_and_the_cache_change_nothing(tmp_path):
    eight_bits = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    groups = {"group_0": {"targets": ["Linear"], "weights": None, "input_activations": eight_bits}}
    settings = PACKED.settings | {"config_groups": groups, "format": "dense", "kv_cache_scheme": eight_bits}
    assert_matches(edited(tiny("llama2"), tmp_path, quantization_config=settings), oracle(tiny("llama2")))


def compressed(**weights):
    return CompressedTensors("pack-quantized", **weights).settings


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "quark"}, "quark"),
        ("awq", "no quant_method"),
        (Awq().settings | {"version": "GEMV"}, 'version: "GEMV"'),
        (Awq().settings | {"backend": "llm-awq"}, "llm-awq"),
        (Awq().settings | {"bits": 8}, "bits: 8"),
        (Gptq(checkpoint_format="marlin").settings, "marlin"),
        (Gptq(is_marlin_format=True).settings, "is_marlin_format"),
        (Gptq(pack_dtype="int16").settings, "pack_dtype"),
        (Gptq(rotation="hadamard").settings, "rotation"),
        (Gptq(group_size=0).settings, "group_size: 0"),
        (Gptq(dynamic={".*": {"bits": 5}}).settings, "bits: 5"),
        (Gptq(dynamic={"(": {}}).settings, "wrong kind"),
        (FP8_BLOCKS.settings | {"fmt": "e5m2"}, "e5m2"),
        (FP8_BLOCKS.settings | {"expert_dtype": "fp4"}, "expert_dtype"),
        (FP8_BLOCKS.settings | {"weight_block_size": [128]}, "weight_block_size"),
        (FP8_BLOCKS.settings | {"weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        (CompressedTensors("nvfp4-pack-quantized").settings, "nvfp4-pack-quantized"),
        (CompressedTensors("dense").settings, 'format: "dense"'),
        (PACKED.settings | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (PACKED.settings | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (PACKED.settings | {"config_groups": ["Linear"]}, "wrong kind"),
        (compressed(type="float", num_bits=4), "num_bits: 4"),
        (compressed(type="float", symmetric=False), "symmetric: false"),
        (compressed(strategy="tensor_group", group_size=16), "tensor_group"),
        (compressed(dynamic=True), "dynamic: true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_implemented_is_refused_from_the_config(tmp_path, settings, complaint):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(StartupError, match=complaint):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("kind", "suffix", "damage", "complaint"),
    [
        ("awq", "qweight", lambda tensor: tensor.T.contiguous(), r"qweight has shape \[38, 100\]"),
        ("awq", "qzeros", lambda tensor: None, "no tensor .*qzeros"),
        ("gptq", "qweight", lambda tensor: tensor.float(), "qweight is F32"),
        ("gptq", "scales", lambda tensor: tensor[1:], "scales has shape"),
        ("gptq", "g_idx", lambda tensor: tensor + 1, "g_idx names a group outside"),
        ("packed", "weight_scale", lambda tensor: tensor.to(torch.uint8), "weight_scale is U8"),
        ("packed, asymmetric", "weight_zero_point", lambda tensor: None, "no tensor .*weight_zero_point"),
        ("int4 in bytes", "weight", lambda tensor: tensor + 1, "does not fit in 4 bits"),
        ("block fp8", "weight", lambda tensor: tensor.view(torch.int8), "weight is I8"),
        ("block fp8", "weight_scale_inv", lambda tensor: tensor.T.contiguous(), "weight_scale_inv has shape"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, kind, suffix, damage, complaint):
    one_matrix(tmp_path, (INTEGERS | OTHERS)[kind])
    key = f"{UP}.{suffix}"
    rewrite(tmp_path, {key: damage(load_file(tmp_path / "model.safetensors")[key])})
    with pytest.raises(StartupError, match=complaint):
        weight_in(tmp_path).read()


def test_packed_tensors_need_a_config(tmp_path):
    one_matrix(tmp_path / "a", Gptq())
    with pytest.raises(StartupError, match="no quantization_config"):
        weight_in(edited(tmp_path / "a", tmp_path / "b", drop=["quantization_config"]))


def test_a_conv1d_has_no_layout_in_fp8(tmp_path):
    folder, _ = quantized("gpt2", tmp_path, FP8_BLOCKS)
    with pytest.raises(StartupError, match="Conv1D"):
        load(folder, "reference")
