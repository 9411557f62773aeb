"""Finding GGUF files, and refusing those that are damaged or hold what is not implemented."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest

from redpoll.model.architectures.build import build_program
from redpoll.model.checkpoint.gguf.choice import choose_files
from redpoll.model.checkpoint.gguf.header import read_header
from redpoll.model.checkpoint.locate import find_model
from redpoll.model.checkpoint.opener import open_checkpoint
from redpoll.model.errors import StartupError
from redpoll.server.text.profile import TextProfile
from support.families import NO_SYSTEM, TOOL_USE, sentencepiece
from support.gguf_files import Type, tiny_gguf, vocabulary_keys, with_vocabulary

ONES = np.ones(72, np.float32)


def start(path):
    """All that a server does with a file, short of reading its matrices."""
    model = find_model(str(path))
    profile = TextProfile(model)
    profile.tokenizer.encode("A redpoll, naïve", add_special_tokens=True)
    build_program(open_checkpoint(model))
    return profile


def refusal(path):
    with pytest.raises(StartupError) as caught:
        start(path)
    [line] = str(caught.value).splitlines()
    return line


def head_of(name):
    return open_checkpoint(find_model(str(name))).table_and_head("model.embed_tokens.weight", 301, 72, False)[1].read()


def test_a_file_is_known_by_its_content(tmp_path):
    path = tiny_gguf().write(tmp_path / "blobs/sha256-0a1b")
    np.testing.assert_array_equal(head_of(path), tiny_gguf().tensors["output.weight"])
    (tmp_path / "page.gguf").write_text("<html>")
    assert "is not a GGUF file" in refusal(tmp_path / "page.gguf")
    assert "there is no file" in refusal(tmp_path / "absent.gguf")


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_is_found_by_any_part_or_its_folder(small_first_shard, tmp_path):
    tiny_gguf().write(tmp_path / "Q8_0/model.gguf", split_max_tensors=8, small_first_shard=small_first_shard)
    parts = sorted((tmp_path / "Q8_0").iterdir())
    for name in (parts[0], parts[-1], tmp_path, f"{tmp_path}:q8_0"):
        np.testing.assert_array_equal(head_of(name), tiny_gguf().tensors["output.weight"])
        assert find_model(str(name)).tensors.keys() == tiny_gguf().tensors.keys()
    parts[1].rename(tmp_path / "renamed")
    assert f"{parts[1].name} is missing" in refusal(parts[0])
    assert f"one of {len(parts)} parts" in refusal(tmp_path / "renamed")
    parts[2].rename(parts[1])
    parts[2].write_bytes((tmp_path / "renamed").read_bytes())
    assert "not the part that its name says" in refusal(parts[0])


FILES = ["README.md", "mmproj-F16.gguf", "imatrix.gguf", "m-BF16.gguf", "m-F16.gguf", "m.Q4_K_M.gguf", "m-Q4_K_S.gguf"]
FILES += ["m-Q4_0.gguf", "m-Q4_0-00001-of-00002.gguf", "m-Q4_0-00002-of-00002.gguf", "m-Q4_0_4_4.gguf"]
PARTS = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        (None, ["m.Q4_K_M.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("m-Q4_K_S.gguf", ["m-Q4_K_S.gguf"]),
        ("Q8_0", PARTS),
    ],
)
def test_a_tag_chooses_one_model(tag, chosen):
    assert choose_files("org/m", FILES + PARTS, tag) == chosen


def test_a_choice_is_never_a_guess():
    assert choose_files("org/m", ["m-IQ2_S.gguf", "mmproj-m.gguf"], None) == ["m-IQ2_S.gguf"]
    with pytest.raises(StartupError, match=r"no GGUF file for Q4_K: .*m-Q4_K_S\.gguf"):
        choose_files("org/m", FILES, "Q4_K")
    with pytest.raises(StartupError, match=r"several GGUF files: .* a-Q4_K_M\.gguf, b-Q4_K_M\.gguf$"):
        choose_files("org/m", ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf", "b-Q8_0.gguf"], None)


def test_templates_end_tokens_and_sampling_come_from_the_file(tmp_path):
    keys = {"tokenizer.chat_template": NO_SYSTEM, "tokenizer.chat_template.tool_use": TOOL_USE}
    keys |= {"tokenizer.ggml.eot_token_id": 259, "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    keys |= {"general.sampling.penalty_last_n": 64}
    profile = start(tiny_gguf().changed(keys).write(tmp_path / "model.gguf"))
    assert profile.template.render([{"role": "user", "content": "Hi"}]) == "user: Hi</s>"
    assert profile.template.knows_tools
    assert profile.end_tokens == {2, 259}
    assert profile.defaults == {"temperature": 0.6, "top_k": 20}
    assert profile.generation.not_applied(context=256) == ["general.sampling.penalty_last_n"]


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "general.type = adapter"),
        ({"general.sampling.mirostat": 2}, {}, "general.sampling.mirostat = 2"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv = 8.0"),
        ({"llama.next\nyear": True}, {}, r"llama.next\nyear = True"),
        ({"llama.attention.head_count_kv": [6, 2]}, {}, "llama.attention.head_count_kv in"),
        ({"llama.rope.scaling.type": "axial"}, {}, "llama.rope.scaling.type = axial"),
        ({"llama.rope.dimension_count": 6}, {}, "llama.rope.dimension_count = 6"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.block_count": 2**31}, {}, "llama.block_count is not an integer from 1 to"),
        ({"llama.block_count": 1}, {}, "tensor blk.1.attn_k.weight in"),
        ({"llama.embedding_length": 73}, {}, "has shape [301, 72], but the metadata implies [301, 73]"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer.ggml.model = rwkv"),
        ({"tokenizer.ggml.pre": "chameleon"}, {}, "tokenizer.ggml.pre = chameleon"),
        ({"tokenizer.ggml.eos_token_id": 301}, {}, "eos_token_id is not an integer from 0 to 300"),
        ({"tokenizer.ggml.merges": ["a b"]}, {}, "tokenizer.ggml.merges is not"),
        ({}, {"output.bias": ONES}, "tensor output.bias in"),
        ({}, {"output_norm.weight": None}, "has no tensor output_norm.weight"),
        ({}, {"output_norm.weight": ONES.astype(np.int32)}, "is of type I32"),
        ({}, {"rope_freqs.weight": 0 * ONES[:6]}, "rope_freqs.weight is not 6 positive floats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_or_not_implemented_is_refused_by_name(keys, tensors, words, tmp_path):
    assert words in refusal(tiny_gguf().changed(keys, tensors).write(tmp_path / "model.gguf"))


@pytest.mark.parametrize(("name", "architecture"), [("neox", "gptneox"), ("gpt2", "gpt2"), ("bert", "bert")])
def test_heads_must_fill_the_width_where_they_have_no_size_of_their_own(name, architecture, tmp_path):
    path = tiny_gguf(name).changed({f"{architecture}.attention.head_count": 12}).write(tmp_path / "model.gguf")
    assert "heads that fill a width of 72" in refusal(path)


def test_other_kinds_of_file_are_named(tmp_path):
    assert "big-endian" in refusal(tiny_gguf().write(tmp_path / "big.gguf", endianess=gguf.GGUFEndian.BIG))
    (tmp_path / "old.gguf").write_bytes(b"GGUF" + struct.pack("<III", 1, 0, 0))
    assert "version 1" in refusal(tmp_path / "old.gguf")
    reranker = tiny_gguf("bert").changed(tensors={"cls.output.weight": ONES})
    assert "is a reranker" in refusal(reranker.write(tmp_path / "reranker.gguf"))


def test_a_file_cut_short_anywhere_is_refused(tmp_path):
    path = tiny_gguf().write(tmp_path / "model.gguf")
    whole = path.read_bytes()
    for length in [*range(4, 60), *range(60, 9000, 97), len(whole) // 2, len(whole) - 32]:
        path.write_bytes(whole[:length])
        assert "truncated or damaged" in refusal(path)


def test_a_file_cut_short_after_it_was_opened_is_refused(tmp_path):
    path = tiny_gguf().write(tmp_path / "model.gguf")
    last = max(read_header(path).tensors.values(), key=lambda tensor: tensor.offset)
    path.write_bytes(path.read_bytes()[: last.end - 1])
    with pytest.raises(StartupError, match="truncated while it was being read"):
        last.read_rows(0, last.num_rows)


def mutations(whole, header_bytes, count):
    """Half land just after a name, where the types, counts, sizes and offsets are."""
    rng = random.Random(0)
    name_ends = [at for at in range(1, header_bytes) if whole[at - 1 : at].islower() and whole[at] < 13]
    for _ in range(count):
        at = rng.choice(name_ends) + 4 * rng.randrange(7) if rng.random() < 0.5 else rng.randrange(header_bytes)
        extreme = rng.choice([0, 1, 3, 2**16, 2**31 - 1, 2**32 - 1, 0x7FC00000]).to_bytes(4, "little")
        patch = rng.choice(
            [extreme, extreme, b"\xff" * 8, rng.randbytes(1), bytes([whole[at] ^ 1 << rng.randrange(8)])]
        )
        yield whole[:at] + patch + whole[at + len(patch) :]


@pytest.mark.parametrize("name", ["mixtral", "phi4-mini", "qwen3-next", "gemma4", "lfm2-moe"])
def test_a_mutated_header_loads_or_gets_one_line_in_bounded_memory(name, tmp_path, capfd):
    contents = tiny_gguf(name, hidden_size=96, intermediate_size=64) if name == "mixtral" else tiny_gguf(name)
    if name == "mixtral":
        contents = with_vocabulary(contents.quantized(Type.Q4_0), vocabulary_keys(sentencepiece(), "llama"))
    path = contents.write(tmp_path / "model.gguf")
    start(path)
    whole = path.read_bytes()
    header_bytes = min(tensor.offset for tensor in read_header(path).tensors.values())
    capfd.readouterr()
    errors = []
    tracemalloc.start()
    try:
        for mutated in mutations(whole, header_bytes, count=200):
            path.write_bytes(mutated)
            try:
                start(path)
            except StartupError as error:
                errors.append(str(error))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(errors) > 100
    assert [error for error in errors if not error.isprintable()] == []
    assert capfd.readouterr() == ("", "")
    assert peak < 20 * 2**20
