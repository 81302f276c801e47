//! What `transformers` calls the tensors of a GGUF file.

use crate::architectures::names::in_layer;

/// Not a weight, but part of the configuration.
pub(super) const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// A block with attention may have its three projections in the tensor that a recurrent one has its own in.
pub(super) const QKV: &str = "linear_attn.in_proj_qkv";

/// These are split before they are loaded.
pub(super) const QKV_AND_GATE: &str = "linear_attn.in_proj_qkv_z";
pub(super) const STRENGTHS: &str = "linear_attn.in_proj_b_a";

/// Each of these has a `weight`, and perhaps a `bias`.
const MODULES: [(&str, &str); 6] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
];

const BLOCK_MODULES: [(&str, &str); 26] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("attn_qkv", QKV),
    ("attn_qkv_gate", QKV_AND_GATE),
    ("ssm_beta_alpha", STRENGTHS),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

/// These go before the others.
const GEMMA_MODULES: [(&str, &str); 9] = [
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("ffn_gate_inp", "router.proj"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
];

const BLOCK_TENSORS: [(&str, &str); 2] = [
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
];

const GEMMA_TENSORS: [(&str, &str); 3] = [
    ("layer_output_scale.weight", "layer_scalar"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
];

/// The number of a tensor's block, and the rest of its name.
pub(super) fn in_block(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

pub(super) fn translate(name: &str, is_gemma: bool) -> Option<String> {
    let Some((layer, rest)) = in_block(name) else {
        return in_module(&MODULES, name);
    };
    let (tensors, modules, experts): (&[_], &[_], _) = if is_gemma {
        (&GEMMA_TENSORS, &GEMMA_MODULES, "experts")
    } else {
        (&BLOCK_TENSORS, &[], "mlp.experts")
    };
    let projection = rest
        .strip_prefix("ffn_")
        .and_then(|rest| rest.strip_suffix("_exps.weight"));
    let own = projection.map(|projection| format!("{experts}.{projection}_proj"));
    let own = own
        .or_else(|| look_up(tensors, rest).map(str::to_owned))
        .or_else(|| in_module(modules, rest));
    own.or_else(|| in_module(&BLOCK_MODULES, rest))
        .map(|own| in_layer(layer, &own))
}

fn in_module(modules: &[(&str, &'static str)], name: &str) -> Option<String> {
    let (module, kind) = name
        .rsplit_once('.')
        .filter(|(_, kind)| ["weight", "bias"].contains(kind))?;
    Some(format!("{}.{kind}", look_up(modules, module)?))
}

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table
        .iter()
        .find(|(known, _)| *known == name)
        .map(|&(_, own)| own)
}
