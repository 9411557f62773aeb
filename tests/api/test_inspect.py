import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from support.models import GPT2, SMOL, oracle

MARY = "When Mary and John went to the store, John gave a drink to"


def inspect(server, **fields):
    return server.http.post("/v1/inspect", json={"prompt": MARY} | fields)


@pytest.mark.parametrize(("fixture", "name", "layer", "head"), [("gpt2", GPT2, 11, 3), ("smol", SMOL, 17, 7)])
@torch.no_grad()
def test_attention_and_the_lens_match_transformers(request, fixture, name, layer, head):
    model, tokenizer = oracle(name), AutoTokenizer.from_pretrained(name)
    model.set_attn_implementation("eager")
    output = model(**tokenizer(MARY, return_tensors="pt"), output_attentions=True, output_hidden_states=True)
    found = inspect(request.getfixturevalue(fixture), layer=layer, head=head).json()
    assert "".join(found["tokens"]) == MARY
    np.testing.assert_allclose(found["attention"], output.attentions[layer][0, head], atol=1e-3)
    final_norm = model.base_model.ln_f if name == GPT2 else model.base_model.norm
    logits = [model.lm_head(final_norm(each[0, -1])) for each in output.hidden_states[1:-1]] + [output.logits[0, -1]]
    assert [guess["token"] for guess in found["lens"]] == [tokenizer.decode(each.argmax()) for each in logits]


def test_gpt2_says_mary_and_looks_at_her(gpt2):
    found = inspect(gpt2, layer=9, head=9).json()
    assert found["lens"][-1]["token"] == found["tokens"][np.argmax(found["attention"][-1])] == " Mary"


def test_the_limits(gpt2):
    assert len(inspect(gpt2, prompt=" a" * 256).json()["attention"]) == 256
    for fields in [{"prompt": " a" * 257}, {"prompt": ""}, {"layer": 12}, {"head": 12}, {"head": -1}]:
        assert inspect(gpt2, **fields).json()["error"]["param"] in fields
