"""What a config.json can turn on that gradgate does not compute, and refusing that by name."""

from collections.abc import Collection

from gradgate.oracle.spec.json_fields import Fields
from gradgate.oracle.spec.layers import Activation

# Keys that must be absent, null, false or zero, and what each would turn on.
_FEATURES = {
    "num_experts": "experts",
    "num_local_experts": "experts",
    "n_routed_experts": "experts",
    "num_experts_per_tok": "experts",
    "mlp_bias": "biases in the feed-forward block",
    "lm_head_bias": "a bias on the head",
    "attention_bias": "attention biases, except Qwen2's",
    "attention_dropout": "attention dropout",
    "attention_chunk_size": "chunked attention",
    "attn_logit_softcapping": "soft-capping",
    "final_logit_softcapping": "soft-capping",
    "rope_interleaved": "interleaved RoPE",
    "use_mrope": "multimodal RoPE",
    "no_rope_layers": "layers without RoPE, except SmolLM3's",
    "add_cross_attention": "cross-attention",
    "per_layer_config": "layers that differ from each other",
    "resid_pdrop": "dropout",
    "embd_pdrop": "dropout",
    "use_bidirectional_attention": "bidirectional attention",
    "enable_moe_block": "experts",
}
# The key that names each activation, and its names there.
_ACTIVATIONS = {
    "silu": ("hidden_act", ("silu", "swish")),
    "gelu_tanh": ("hidden_activation", ("gelu_pytorch_tanh", "gelu_new")),
}


def refuse_features(
    fields: Fields, name: str, activation: Activation, computes: Collection[str]
) -> None:
    """Refuse all that the model of this `name` in transformers has, but the keys it `computes`."""
    own = f"{name}ForCausalLM"
    if {other.lower() for other in fields.get("architectures", list, [])} - {own.lower()}:
        fields.refuse("architectures", f"gradgate computes only {own}")
    has_code = fields.inner("auto_map").values.keys() & {"AutoModel", "AutoModelForCausalLM"}
    if has_code and "auto_map" not in computes:
        fields.refuse("auto_map", "gradgate never runs a model's own code")
    for key, feature in _FEATURES.items():
        if fields.values.get(key) and key not in computes:
            fields.refuse(key, f"gradgate does not compute {feature}")
    key, names = _ACTIVATIONS[activation]
    if fields.get(key, str, names[0]) not in names:
        fields.refuse(key, f"gradgate computes only {names[0]}")
    if not fields.get("is_causal", bool, True):
        fields.refuse("is_causal", "gradgate computes only causal attention")
