def test_the_routes_that_lm_eval_probes(gpt2):
    assert gpt2.http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
    text = "Hello dog橶<|endoftext|>"
    tokens = gpt2.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
    assert (tokens[:2], tokens[-1]) == ([15496, 3290], 50256)
    assert gpt2.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    assert gpt2.http.post("/detokenize", json={"tokens": [50257]}).status_code == 400


def test_the_longest_run_of_whitespace(gpt2):
    statuses = [
        gpt2.http.post("/tokenize", json={"prompt": " " * size + "x"}).status_code for size in (2**19 - 1, 2**19)
    ]
    assert statuses == [200, 400]
