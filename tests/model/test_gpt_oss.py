"""What only gpt-oss has: experts in MXFP4, sinks, and an <|end|> that ends no reply."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from redpoll.model.architectures.build import build_program
from redpoll.model.backends.resources import bytes_of_weights
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.checkpoint.reader import Checkpoint, RandomCheckpoint
from redpoll.model.errors import StartupError
from redpoll.model.options import BackendOptions
from redpoll.model.program.ops import Experts
from redpoll.model.tokenizer.tokenizer import Tokenizer
from support.engines import BACKENDS_SLOW_CUDA, TUNED_SLOW_CUDA, load, prompt_logprobs
from support.families import byte_level
from support.gguf_files import original, tiny_gguf, vocabulary_keys
from support.models import VOCAB, edited, oracle, oracle_logprobs, random_tokens, tiny


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A checkpoint with random blocks, and the model that transformers unpacks them to. Its downs are square."""
    folder = tmp_path_factory.mktemp("mxfp4")
    model = oracle(original("gpt-oss", hidden_size=64, intermediate_size=64))
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, tensor in model.state_dict().items():
        if not name.endswith("_proj"):
            tensors[name] = tensor
            continue
        count, depth, width = tensor.shape
        blocks = torch.randint(256, (count, width, depth // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
        tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder, model


@pytest.mark.parametrize("backend", BACKENDS_SLOW_CUDA)
def test_mxfp4_has_the_values_that_transformers_gives_it(packed, backend):
    folder, model = packed
    errors = prompt_logprobs(load(folder, backend), random_tokens(60)) - oracle_logprobs(model, random_tokens(60))
    assert np.median(np.abs(errors)) < {"reference": 1e-5, "cpu": 0.02, "cuda": 0.01}[backend]


def test_mxfp4_stays_quantized_and_is_sized_so_before_a_download(packed):
    checkpoint = Checkpoint(packed[0])
    real = build_program(checkpoint)
    assert all(weight.parts for op in real.ops if isinstance(op, Experts) for weight in op.ups + op.downs)
    stand_in = build_program(RandomCheckpoint(checkpoint.config, torch.device("cpu")))
    assert bytes_of_weights(stand_in, BackendOptions("cpu"), 2) == bytes_of_weights(real, BackendOptions("cpu"), 2)


@pytest.mark.parametrize("backend", TUNED_SLOW_CUDA)
def test_a_sink_counts_once_over_several_splits_of_the_keys(tmp_path, backend):
    folder = edited(tiny("gpt-oss"), tmp_path, max_position_embeddings=600, layer_types=["full_attention"] * 2)
    found = prompt_logprobs(load(folder, backend, dtype="float32", step_tokens=128), random_tokens(520))
    np.testing.assert_allclose(found, oracle_logprobs(oracle(folder), random_tokens(520)), atol=3e-4)


def test_another_limit_is_refused(tmp_path):
    with pytest.raises(StartupError, match="swiglu_limit"):
        load(edited(tiny("gpt-oss"), tmp_path, swiglu_limit=5.0), "reference")


def test_in_a_gguf_file_a_reply_goes_on_past_the_end_of_its_thoughts(tmp_path):
    library = byte_level()
    library.add_special_tokens(["<|end|>", "<|return|>", "<|call|>"])
    contents = tiny_gguf("gpt-oss").changed(vocabulary_keys(library, "gpt2", pre="gpt-4o", size=VOCAB))
    tokenizer = Tokenizer(find_model(str(contents.write(tmp_path / "model.gguf"))))
    ends = {tokenizer.decode([token]) for token in tokenizer.ids_of("eos_token")}
    assert ends - {"</s>"} == {"<|return|>", "<|call|>"}
