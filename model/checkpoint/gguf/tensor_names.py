"""From the name that an architecture gives a module to GGUF's. In the tables, {} stands for a layer's number."""

import re

Names = dict[str, str]

NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
EXPERT = re.compile(r"(?<=\.experts)\.([0-9]+)")


def in_layers(prefix: str, stored_prefix: str, names: Names) -> Names:
    return {f"{prefix}.{{}}.{name}": f"{stored_prefix}.{{}}.{stored}" for name, stored in names.items()}


DECODER_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "block_sparse_moe.gate": "ffn_gate_inp",
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
}
DECODER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm"}
DECODER |= in_layers("model.layers", "blk", DECODER_LAYER)

# Gemma and OLMo norm each block's output, so one name means another norm than in Llama.
POST_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
POST_NORMED_DECODER = DECODER | in_layers("model.layers", "blk", POST_NORMS)

GPT_OSS_LAYER = {
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks",
    "mlp.router": "ffn_gate_inp",
}
GPT_OSS = DECODER | in_layers("model.layers", "blk", GPT_OSS_LAYER)

NEOX_LAYER = {
    "input_layernorm": "attn_norm",
    "attention.qkv": "attn_qkv",
    "attention.dense": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.dense_h_to_4h": "ffn_up",
    "mlp.dense_4h_to_h": "ffn_down",
}
NEOX = {"gpt_neox.embed_in": "token_embd", "gpt_neox.final_layer_norm": "output_norm"}
NEOX |= in_layers("gpt_neox.layers", "blk", NEOX_LAYER)

GPT2_LAYER = {
    "ln_1": "attn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "ln_2": "ffn_norm",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}
GPT2 = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"} | in_layers("h", "blk", GPT2_LAYER)

BERT_LAYER = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
BERT = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.LayerNorm": "token_embd_norm",
} | in_layers("encoder.layer", "blk", BERT_LAYER)


def t5_feed_forward(module: str) -> Names:
    return {
        f"{module}.layer_norm": "ffn_norm",
        f"{module}.DenseReluDense.wi": "ffn_up",
        f"{module}.DenseReluDense.wi_0": "ffn_gate",
        f"{module}.DenseReluDense.wi_1": "ffn_up",
        f"{module}.DenseReluDense.wo": "ffn_down",
    }


T5_ATTENTION = {f"layer.0.SelfAttention.{part}": f"attn_{part}" for part in "qkvo"}
T5_ATTENTION |= {"layer.0.layer_norm": "attn_norm", "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b"}
T5_CROSS_ATTENTION = {f"layer.1.EncDecAttention.{part}": f"cross_attn_{part}" for part in "qkvo"}
T5_CROSS_ATTENTION |= {"layer.1.layer_norm": "cross_attn_norm"}
T5 = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    "decoder.final_layer_norm": "dec.output_norm",
}
T5 |= in_layers("encoder.block", "enc.blk", T5_ATTENTION | t5_feed_forward("layer.1"))
T5 |= in_layers("decoder.block", "dec.blk", T5_ATTENTION | T5_CROSS_ATTENTION | t5_feed_forward("layer.2"))


def stored_name(name: str, names: Names) -> tuple[str | None, int | None]:
    """A tensor's name in the file, if the family has it. An expert's is that of a stack, and comes with its index."""
    expert = EXPERT.search(name)
    if not name.endswith((".weight", ".bias")):  # a parameter of no module's, which a file has as a weight
        name += ".weight"
    module, _, suffix = EXPERT.sub("", name).rpartition(".")
    layer = NUMBER.search(module)
    template = names.get(NUMBER.sub("{}", module, count=1))
    if template is None:
        return None, None
    return f"{template.format(layer and layer[0])}.{suffix}", int(expert[1]) if expert else None
