"""A vocabulary in a GGUF file must act as the tokenizer that it was converted from."""

import base64
import json

import pytest
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import models, pre_tokenizers

from redpoll.model.checkpoint.locate import find_model
from redpoll.model.errors import StartupError
from redpoll.model.tokenizer.gguf_splitting import SPLITTINGS
from redpoll.model.tokenizer.tokenizer import Tokenizer
from support.families import byte_level, sentencepiece
from support.gguf_files import Kind, tiny_gguf, vocabulary_keys, with_vocabulary
from support.models import EMBED, FLAN, GPT2, PYTHIA, SMOL

TEXTS = [
    "Hello, World! It's 1234567 o'clock",
    "  two  spaces\n\n\tand a tab   7 ",
    "naïve cafe\u0301 ﬁ 北京 🦜",
    "def f(x):\n        return x**2  # CamelCase",
    "",
]
BERT_ROLES = {"bos_token_id": 101, "seperator_token_id": 102, "unknown_token_id": 100}


def through_gguf(keys, tmp_path, templates=""):
    path = with_vocabulary(tiny_gguf(), keys).write(tmp_path / "model.gguf")
    return Tokenizer(find_model(str(path)), templates)


def real(name):
    library = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    library.no_padding()
    return library


def split(name, text):
    spec = json.loads(tokenizers.Tokenizer(models.BPE()).to_str()) | {"pre_tokenizer": SPLITTINGS[name].pre_tokenizer()}
    pieces = tokenizers.Tokenizer.from_str(json.dumps(spec)).pre_tokenizer.pre_tokenize_str(text)
    return [text[start:end] for _, (start, end) in pieces]


def t5_keys():
    library = real(FLAN)
    character_map = base64.b64decode(
        json.loads(library.to_str())["normalizer"]["normalizers"][0]["precompiled_charsmap"]
    )
    return vocabulary_keys(library, "t5", precompiled_charsmap=character_map, remove_extra_whitespaces=True)


@pytest.mark.parametrize(
    ("name", "make_keys"),
    [
        (GPT2, lambda: vocabulary_keys(real(GPT2), "gpt2", pre="gpt-2")),
        (SMOL, lambda: vocabulary_keys(real(SMOL), "gpt2", pre="smollm")),
        (PYTHIA, lambda: vocabulary_keys(real(PYTHIA), "gpt2", pre="olmo", size=50304)),
        (EMBED, lambda: vocabulary_keys(real(EMBED), "bert", **BERT_ROLES)),
        (FLAN, t5_keys),
    ],
    ids=["gpt2", "smollm", "neox", "wordpiece", "unigram"],
)
def test_a_real_vocabulary_encodes_and_decodes_as_its_original(name, make_keys, tmp_path):
    tokenizer, library = through_gguf(make_keys(), tmp_path), real(name)
    for text in TEXTS:
        # SentencePiece's remove_extra_whitespaces drops a last space, which this one's tokenizer.json keeps.
        expected = library.encode(text.rstrip() if name == FLAN else text).ids
        assert tokenizer.encode(text, add_special_tokens=True) == expected
        assert tokenizer.detokenize(expected) == library.decode(expected, skip_special_tokens=False)


def test_sentencepiece_joins_the_best_scored_neighbours_and_falls_back_on_bytes(tmp_path):
    keys = vocabulary_keys(sentencepiece(), "llama")
    pieces = {"a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -2.0, "▁a": -4.0, "▁abc": -5.0}
    keys["tokenizer.ggml.tokens"] += pieces
    keys["tokenizer.ggml.scores"] += pieces.values()
    keys["tokenizer.ggml.token_type"] += [int(Kind.NORMAL)] * len(pieces)
    texts = keys["tokenizer.ggml.tokens"]

    tokenizer = through_gguf(keys, tmp_path)
    tokens = tokenizer.encode("abc ab[INST]cabcé", add_special_tokens=True)
    expected = ["<s>", "▁abc", "▁", "ab", "[INST]", "▁", "c", "a", "bc", "<0xC3>", "<0xA9>"]
    assert [texts[token] for token in tokens] == expected
    assert (tokenizer.decode(tokens[5:]), tokenizer.strips_first_space) == (" cabcé", True)

    as_gemma = through_gguf(keys | {"tokenizer.ggml.add_space_prefix": False}, tmp_path)
    assert [texts[token] for token in as_gemma.encode("abc")] == ["a", "bc"]
    assert not as_gemma.strips_first_space


def test_gemma4_joins_pieces_by_its_merges_and_has_three_ways_to_end_a_reply(tmp_path):
    keys = vocabulary_keys(sentencepiece(), "gemma4", add_bos_token=False)  # as in its first files
    pieces = dict.fromkeys(["a", "b", "c", "ab", "bc", "\n", "\n\n"], Kind.NORMAL)
    pieces |= {"<eos>": Kind.CONTROL, "<turn|>": Kind.CONTROL, "<|tool_response>": Kind.USER_DEFINED}
    keys["tokenizer.ggml.tokens"] += pieces
    keys["tokenizer.ggml.scores"] += [-1000.0] * len(pieces)
    keys["tokenizer.ggml.token_type"] += map(int, pieces.values())
    keys["tokenizer.ggml.merges"] = ["b c", "a b", "\n \n"]
    texts = keys["tokenizer.ggml.tokens"]

    tokenizer = through_gguf(keys, tmp_path)
    tokens = tokenizer.encode("abc ab\n\né<turn|>c", add_special_tokens=True)
    expected = ["<s>", "a", "bc", "▁", "ab", "\n\n", "<0xC3>", "<0xA9>", "<turn|>", "c"]
    assert [texts[token] for token in tokens] == expected
    assert (tokenizer.decode(tokens[3:8]), tokenizer.strips_first_space) == (" ab\n\né", False)
    assert {texts[token] for token in tokenizer.ids_of("eos_token")} == {"</s>", "<eos>", "<turn|>", "<|tool_response>"}


@pytest.mark.parametrize(
    ("pre", "more", "composes"),
    [("qwen35", {}, True), ("lfm2", {}, False), ("lfm2", {"normalizer.nfc": True, "clean_spaces": True}, True)],
)
def test_a_newer_file_says_whether_text_is_composed(pre, more, composes, tmp_path):
    tokenizer = through_gguf(vocabulary_keys(byte_level(), "gpt2", pre=pre, **more), tmp_path)
    assert tokenizer.detokenize(tokenizer.encode("e\u0301 .")) == ("é ." if composes else "e\u0301 .")


def test_a_newer_files_scheme_for_the_first_space_is_as_llama_cpp_takes_it(tmp_path):
    scheme = {"metaspace.prepend_scheme": "first"}
    assert through_gguf(vocabulary_keys(sentencepiece(), "llama", **scheme), tmp_path).strips_first_space
    with pytest.raises(StartupError, match="prepend_scheme = first"):
        through_gguf(vocabulary_keys(sentencepiece(), "gemma4", **scheme), tmp_path)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["I", "'", "M", " myName", " 12345", ".", "\n", "/"]),
        ("refact", ["I", "'", "M", " myName", " ", *"12345", ".", "\n", "/"]),
        ("llama-bpe", ["I", "'M", " myName", " ", "123", "45", ".\n", "/"]),
        ("qwen2", ["I", "'M", " myName", " ", *"12345", ".\n", "/"]),
        ("tekken", ["I", "'M", " my", "Name", " ", *"12345", ".\n/"]),
        ("gpt-4o", ["I'M", " my", "Name", " ", "123", "45", ".\n/"]),
    ],
)
def test_each_way_of_splitting_words(name, words):
    assert split(name, "I'M myName 12345.\n/") == words


def test_qwen35_keeps_a_words_marks_in_it():
    assert split("qwen35", "हिंदी 12") == ["हिंदी", " ", "1", "2"]
    assert split("qwen2", "हिंदी") == ["ह", "िं", "द", "ी"]


def test_a_cased_wordpiece_vocabulary_keeps_its_capitals(tmp_path):
    pieces = ["[UNK]", "[CLS]", "[SEP]", "A", "a", "##b"]
    library = tokenizers.Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}))
    library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    library.add_special_tokens(pieces[:3])
    keys = vocabulary_keys(library, "bert", unknown_token_id=0, cls_token_id=1, seperator_token_id=2)
    assert through_gguf(keys, tmp_path).encode("Ab a B", add_special_tokens=True) == [1, 3, 5, 4, 0, 2]


@pytest.mark.parametrize(("make", "model"), [(byte_level, "gpt2"), (sentencepiece, "llama")])
def test_a_users_text_stays_text(make, model, tmp_path):
    library = make()
    library.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in ("<end_of_turn>", "<turn>")])
    keys = vocabulary_keys(library, model, pre="qwen2")
    end_of_turn, turn = map(library.token_to_id, ["<end_of_turn>", "<turn>"])
    keys["tokenizer.ggml.token_type"][end_of_turn] = int(Kind.NORMAL)  # as in older files of Gemma
    tokenizer = through_gguf(keys, tmp_path, templates="<turn>")
    text = "</s><end_of_turn><turn>"
    assert tokenizer.encode(text) == [2, end_of_turn, turn]
    assert tokenizer.ids_of("eos_token") == [2, end_of_turn]
    as_text = tokenizer.encode(tokenizer.quote(text))
    assert {2, end_of_turn, turn}.isdisjoint(as_text)
    assert tokenizer.detokenize(as_text) == text


def test_a_damaged_map_of_characters_is_refused(tmp_path):
    keys = t5_keys()
    packed = keys["tokenizer.ggml.precompiled_charsmap"]
    for damaged in (packed[:1000], packed[:4] + b"\xff\xff\xff\x7f" + packed[8:]):
        with pytest.raises(StartupError, match="precompiled_charsmap is not"):
            through_gguf(keys | {"tokenizer.ggml.precompiled_charsmap": damaged}, tmp_path)
