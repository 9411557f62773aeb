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

QWEN35_LAYER = {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_qkvz": "ssm_in",  # only in the first files of Qwen3-Next
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_ba": "ssm_ba",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
}
QWEN35 = DECODER | in_layers("model.layers", "blk", QWEN35_LAYER)

GEMMA4_LAYER = {
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "router.proj": "ffn_gate_inp",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.gate_proj": "ffn_gate_exps",
    "experts.up_proj": "ffn_up_exps",
    "experts.down_proj": "ffn_down_exps",
}
GEMMA4 = POST_NORMED_DECODER | in_layers("model.layers", "blk", GEMMA4_LAYER)
GEMMA4 |= {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}

LFM2_LAYER = {
    "operator_norm": "attn_norm",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.experts.w1": "ffn_gate_exps",
    "feed_forward.experts.w3": "ffn_up_exps",
    "feed_forward.experts.w2": "ffn_down_exps",
}
LFM2 = DECODER | in_layers("model.layers", "blk", LFM2_LAYER)
LFM2 |= {"model.embedding_norm": "token_embd_norm"}  # it is the final norm, whatever both names say

# Parameters of no module's that a file does not have as weights. These names are whole, and the same in any family.
LAYER_PARAMETERS = {
    "feed_forward.expert_bias": "exp_probs_b.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "router.scale": "ffn_gate_inp.scale",
}
PARAMETERS = in_layers("model.layers", "blk", LAYER_PARAMETERS)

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
    if parameter := translated(name, PARAMETERS):
        return parameter, None
    expert = EXPERT.search(name)
    if not name.endswith((".weight", ".bias")):  # any other parameter of no module's is a weight in a file
        name += ".weight"
    module, _, suffix = EXPERT.sub("", name).rpartition(".")
    stored_module = translated(module, names)
    if stored_module is None:
        return None, None
    return f"{stored_module}.{suffix}", int(expert[1]) if expert else None


def translated(name: str, names: Names) -> str | None:
    layer = NUMBER.search(name)
    template = names.get(NUMBER.sub("{}", name, count=1))
    return template and template.format(layer and layer[0])
