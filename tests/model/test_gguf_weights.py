"""GGUF's tensors: every type against the gguf package, and every family against transformers."""

import gguf
import numpy as np
import pytest
import torch

from redpoll.model.architectures import model_type_of
from redpoll.model.architectures.build import build_program
from redpoll.model.checkpoint.gguf.blocks import BLOCK_TYPES
from redpoll.model.checkpoint.gguf.header import read_header
from redpoll.model.checkpoint.gguf.tensor_types import TENSOR_TYPES
from redpoll.model.checkpoint.gguf.weights import as_weight
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.checkpoint.opener import open_checkpoint
from redpoll.model.program.ops import Linear
from redpoll.server.engine.protocol import Request, Sampling
from support.engines import load, prompt_logprobs, run, tokens_of
from support.gguf_files import ARCHITECTURES, Contents, Type, converted, original, tiny_gguf
from support.models import ENCODERS, TINY, oracle, oracle_logprobs, random_tokens

# GGUF has no keys for what sets these apart.
NOT_IN_GGUF = {"gpt2-unusual", "llama-multi-query", "gemma3-vision", "mistral3-vision", "ministral"}
WIDE = {"hidden_size": 96, "intermediate_size": 64}  # whole blocks of 32


def logprobs(path, length=77, **options):
    engine = load(path, "reference", cache_tokens=512, **options)
    return prompt_logprobs(engine, random_tokens(length))


def random_blocks(kind, path):
    """300 rows of random bytes, which are more than are read at once."""
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    rows = np.random.default_rng(0).integers(0, 256, (300, 768 // block_weights * block_bytes), np.uint8)
    Contents({"general.architecture": "llama"}, {"matrix": (rows, kind)}).write(path)
    with np.errstate(all="ignore"):
        return read_header(path).tensors["matrix"], gguf.dequantize(rows, kind)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # some random scales are not finite
@pytest.mark.parametrize("name", [each.name for each in TENSOR_TYPES.values()])
def test_each_type_has_the_values_that_the_package_gives(name, tmp_path):
    tensor, expected = random_blocks(Type[name], tmp_path / "blocks.gguf")
    weight = as_weight(tensor, torch.float16)
    np.testing.assert_array_equal(weight.read().float().numpy(), expected)
    assert bool(weight.parts) == (name in BLOCK_TYPES)


def test_every_type_that_the_package_unpacks_is_read():
    unpacked = {kind.value: kind.name for kind in [Type.F32, Type.F16, *gguf.quants._type_traits]}
    assert {number: each.name for number, each in TENSOR_TYPES.items()} == unpacked


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_any_rows_of_a_permuted_weight_are_what_its_format_says(name, tmp_path):
    tensor, stored = random_blocks(Type[name], tmp_path / "blocks.gguf")
    expected = stored.reshape(-1, 10, 2, 768).swapaxes(1, 2).reshape(-1, 768)
    [part] = as_weight(tensor, torch.float16, interleaved_head_size=20).parts
    form = part.format
    for start, end in [(0, 1), (7, 71), (299, 300)]:
        rows = part.read(start, end)
        np.testing.assert_array_equal(rows.dequantize().numpy(), expected[start:end])
        assert int(rows.codes.max()) < 2**form.bits
        assert (rows.scales.dtype, rows.scales.shape) == (form.scale_dtype, (end - start, 768 // form.span))
        has_fields = [each is not None for each in (rows.multipliers, rows.offsets, rows.offset_multipliers)]
        assert has_fields == [form.has_multipliers, form.has_offsets, form.has_offset_multipliers]


@pytest.mark.parametrize("name", [name for name in TINY if name not in NOT_IN_GGUF])
def test_each_family_matches_transformers(name, tmp_path):
    expected = oracle_logprobs(oracle(original(name)), random_tokens(77))
    np.testing.assert_allclose(logprobs(tiny_gguf(name).write(tmp_path / "model.gguf")), expected, atol=2e-4)


def test_no_family_is_left_out():
    model_types = {model_type for model_type, *_ in [*TINY.values(), *ENCODERS.values()]}
    text_types = {model_type_of({"model_type": model_type}) for model_type in model_types}
    assert text_types - ARCHITECTURES.keys() == {"ministral"}  # it is stored as llama


def test_a_long_context_takes_the_long_rope_factors(tmp_path):
    expected = oracle_logprobs(oracle(original("phi4-mini")), random_tokens(300))
    found = logprobs(tiny_gguf("phi4-mini").write(tmp_path / "model.gguf"), length=300, max_context=512)
    np.testing.assert_allclose(found, expected, atol=2e-4)


def test_the_largest_gemma_scales_its_scores_by_its_width(tmp_path):
    folder = original("gemma2", num_hidden_layers=46, query_pre_attn_scalar=12)
    found = logprobs(converted(folder).write(tmp_path / "model.gguf"), length=8)
    np.testing.assert_allclose(found, oracle_logprobs(oracle(folder), random_tokens(8)), atol=1e-3)


def test_ollamas_gemma_is_read_without_its_vision_tower(tmp_path):
    standard = tiny_gguf("gemma3")
    keys = dict.fromkeys(key for key in standard.keys if "rope" in key or "epsilon" in key)
    keys |= {"gemma3.rope.global.freq_base": 5000.0, "gemma3.rope.local.freq_base": 100.0}
    keys |= {"gemma3.context_length": 131072, "gemma3.vision.block_count": 1, "gemma3.mm.tokens_per_image": 256}
    path = standard.changed(keys, {"v.post_layernorm.weight": np.ones(8, np.float32)}).write(tmp_path / "sha256-0")
    np.testing.assert_array_equal(logprobs(path, max_context=256), logprobs(standard.write(tmp_path / "model.gguf")))


def test_the_first_mixtral_files_have_a_tensor_for_each_expert(tmp_path):
    stacked = tiny_gguf("mixtral")
    changes = {}
    for name, stack in stacked.tensors.items():
        if "_exps" in name:
            changes |= {name: None} | {name.replace("_exps", f".{at}"): matrix for at, matrix in enumerate(stack)}
    found = logprobs(stacked.changed(tensors=changes).write(tmp_path / "apart.gguf"))
    np.testing.assert_array_equal(found, logprobs(stacked.write(tmp_path / "stacked.gguf")))


@pytest.mark.parametrize(
    ("name", "sizes", "dtype"),
    [
        ("llama3", WIDE, torch.float16),
        ("neox", WIDE, torch.float16),
        ("mixtral", WIDE, torch.float16),
        ("gpt2", {"n_embd": 96}, torch.float16),
        ("gemma2", WIDE | {"head_dim": 16}, torch.bfloat16),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantized_model_stays_so_and_matches_its_values_in_floats(name, sizes, dtype, tmp_path):
    contents = tiny_gguf(name, **sizes).quantized(Type.Q5_1)
    path = contents.write(tmp_path / "quantized.gguf")
    program = build_program(open_checkpoint(find_model(str(path))))
    weights = [op.weight for op in program.decoder if isinstance(op, Linear)]
    assert {(bool(weight.parts), weight.dtype) for weight in weights} == {(True, dtype)}
    np.testing.assert_allclose(logprobs(path), logprobs(contents.dequantized().write(tmp_path / "f32.gguf")), atol=1e-5)


@pytest.mark.parametrize("pooling", [gguf.PoolingType.MEAN, gguf.PoolingType.CLS])
def test_bert_matches_transformers(pooling, tmp_path):
    path = tiny_gguf("bert").changed({"bert.pooling_type": int(pooling)}).write(tmp_path / "model.gguf")
    tokens = random_tokens(30)
    [[update]] = run(load(path, "reference", max_context=80), [Request(0, tokens, 0, num_input=len(tokens))])
    output = oracle(original("bert"), "AutoModel")(torch.tensor([tokens]))[0][0].detach()
    expected = output.mean(0) if pooling == gguf.PoolingType.MEAN else output[0]
    np.testing.assert_allclose(np.frombuffer(update.prompt.vector, np.float32), expected, atol=2e-4)


@pytest.mark.parametrize("name", ["t5", "t5-gated"])
def test_t5_matches_transformers(name, tmp_path):
    engine, tokens = (
        load(tiny_gguf(name).write(tmp_path / "model.gguf"), "reference", max_context=128),
        random_tokens(70),
    )
    [updates] = run(engine, [Request(0, [*tokens, 0], 5, Sampling(top_logprobs=0), num_input=len(tokens))])
    labels = torch.tensor([tokens_of(updates)])
    logits = oracle(original(name), ENCODERS[name][2])(torch.tensor([tokens]), labels=labels).logits.detach()
    expected = logits.log_softmax(2).gather(2, labels[..., None]).flatten()
    np.testing.assert_allclose([update.score.logprob for update in updates], expected, atol=5e-4)
