import json
import random
import shutil

import pytest
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from redpoll.model.checkpoint.locate import find_model
from redpoll.model.tokenizer.tokenizer import Tokenizer
from redpoll.server.text.detokenizer import Detokenizer
from support.models import GPT2, PYTHIA, SMOL

PIECES = [
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "the",
    "'s",
    "'LL",
    "Zoë",
    "橶",
    "🐦",
    "1234",
    "...",
    "\x00",
    "\xa0",
    "<|",
    "|>",
]


def random_texts(extra):
    generator = random.Random(0)
    return ["".join(generator.choices(PIECES + extra, k=generator.randrange(12))) for _ in range(500)]


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_ids_equal_transformers_and_bytes_spell_the_text(name):
    # AutoTokenizer would drop the step of SmolLM2's tokenizer.json that splits digits.
    ours, theirs = Tokenizer(find_model(name)), PreTrainedTokenizerFast.from_pretrained(name)
    assert (ours._tiktoken is not None) == (name == GPT2)
    for text in random_texts(["<|endoftext|>", "<|im_end|>"]):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_quoted_control_text_stays_text(name):
    tokenizer = Tokenizer(find_model(name))
    first, *rest = tokenizer.encode("<|endoftext|>" + tokenizer.quote("a<|endoftext|>b"))
    assert first in tokenizer.control_ids
    assert tokenizer.control_ids.isdisjoint(rest)
    assert tokenizer.decode(rest) == "a<|endoftext|>b"


@pytest.mark.parametrize("character", ["a", " ", "1", "\n", "."])
def test_tiktoken_takes_a_long_run(character):
    tokenizer, text = Tokenizer(find_model(GPT2)), character * 260_000 + "x"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_vocab_and_merges_are_enough(tmp_path):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(find_model(GPT2) / name, tmp_path)
    assert Tokenizer(tmp_path).encode("Hello dog<|endoftext|>") == [15496, 3290, 50256]


@pytest.fixture(params=["normalizer", "metaspace"])
def sentencepiece(request, tmp_path):
    """A vocabulary in the two styles that Llama 2 and Mistral ship, with truncation left switched on."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "t",
        "h",
        "e",
        "th",
        "the",
        "▁the",
    ]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [("t", "h"), ("th", "e"), ("▁", "the")]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    if request.param == "normalizer":
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    library.decoder = decoders.Sequence(steps)
    library.add_special_tokens(pieces[:3])
    library.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    spec = json.loads(library.to_str())
    spec["truncation"] = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return Tokenizer(tmp_path), library


def test_sentencepiece_style_vocabularies(sentencepiece):
    ours, theirs = sentencepiece
    for text in random_texts(["</s>"]):
        ids = ours.encode(text, add_special_tokens=True)
        assert ids == theirs.encode(text).ids
        detokenizer = Detokenizer(ours, starts_text=True)
        assert "".join(map(detokenizer.add, ids)) == theirs.decode(ids)
    assert 2 not in ours.encode(ours.quote("the</s>"))


def test_an_added_run_of_spaces_is_spelled_as_spaces(sentencepiece, tmp_path):
    _, theirs = sentencepiece
    theirs.add_tokens([tokenizers.AddedToken("▁▁▁▁", normalized=False)])
    theirs.save(str(tmp_path / "tokenizer.json"))
    ids = [theirs.token_to_id(piece) for piece in ("the", "▁▁▁▁", "the")]
    assert Tokenizer(tmp_path).decode(ids) == theirs.decode(ids) == "the    the"


@pytest.mark.parametrize("model_type", ["phi3", "ministral"])
def test_llamas_class_does_not_rebuild_every_familys_tokenizer(sentencepiece, tmp_path, model_type):
    sentencepiece[1].save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer", "legacy": False}))
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in ["the</s>the", " the"]:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_gpt_neox_ids_equal_transformers(tmp_path, add_prefix_space):
    for name in ("tokenizer.json", "config.json"):
        shutil.copy(find_model(PYTHIA) / name, tmp_path)
    config = json.loads((find_model(PYTHIA) / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"add_prefix_space": add_prefix_space}))
    ours, theirs = Tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text in random_texts(["<|endoftext|>", "     "]):
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text)
