"""How the families of language models differ: in their blocks, configs and tensors' names."""

from typing import NamedTuple

from .rope import require_scaling
from .settings import ACTIVATIONS, Config, require


class Family(NamedTuple):
    head_norms: bool = False
    """Each head of q and k is normalised."""
    post_norms: bool = False
    """The results of attention and of the MLP are normalised before they join the residual."""
    weight_shift: float = 0
    cast_before_weight: bool = True
    scales_embeddings: bool = False
    caps_scores: bool = False
    sinks: bool = False
    expert_activation: str | None = None
    """If it is not the config's activation."""
    interleaved_in_gguf: bool = False
    """llama.cpp orders the rows of q and k so that the columns of a rotary pair are neighbours."""


LLAMA = Family(interleaved_in_gguf=True)
GEMMA = Family(post_norms=True, weight_shift=1, cast_before_weight=False, scales_embeddings=True)
FAMILIES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "mixtral": LLAMA,
    "qwen2": Family(),
    "qwen2_5_vl_text": Family(),
    "qwen3": Family(head_norms=True),
    "qwen3_moe": Family(head_norms=True),
    "gemma2": GEMMA._replace(caps_scores=True),
    "gemma3_text": GEMMA._replace(head_norms=True),
    "gpt_oss": Family(cast_before_weight=False, sinks=True, expert_activation="clamped_swiglu"),
}

NAMES = {  # from those of transformers' checkpoints to the ones used here
    r"^(model\.|language_model\.)+": "",
    r"block_sparse_moe\.": "mlp.",
    r"mlp\.router\.": "mlp.gate.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"_proj$": "_proj.weight",
    r"_proj_bias$": "_proj.bias",
}
GGUF_NAMES = {
    r"^blk\.": "layers.",
    "^token_embd": "embed_tokens",
    "^output_norm": "norm",
    r"^output\.": "lm_head.",
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    r"attn_([qkv]|o)(utput)?\.": r"self_attn.\1_proj.",
    r"attn_([qk]_norm)": r"self_attn.\1",
    r"attn_sinks\.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.gate",
    r"ffn_(gate|up|down)\.": r"mlp.\1_proj.",
    r"ffn_(gate|up|down)_exps": r"mlp.experts.\1_proj",
}
VISION = ("visual.", "vision_tower.", "multi_modal_projector.")
"""The tensors that a prompt without images does not need."""


def text_config(whole: Config) -> Config:
    """A language model's config in one form for all families, if all of it is implemented."""
    require(whole, model_type=[*FAMILIES, "gemma3", "qwen2_5_vl"])
    config = dict(whole) | {k: v for k, v in whole.get("text_config", {}).items() if v is not None}
    config["tie_word_embeddings"] |= whole.get("tie_word_embeddings", False)
    require(
        config, model_type=[*FAMILIES], hidden_act=[*ACTIVATIONS], hidden_activation=[*ACTIVATIONS]
    )
    require(config, use_bidirectional_attention=[None, False], rope_interleaved=[False])
    require(config, swiglu_alpha=[1.702], swiglu_limit=[7])
    if config["model_type"] == "llama":
        require(config, sliding_window=[None])

    every_layer = "sliding_attention" if config.get("sliding_window") else "full_attention"
    types = config.get("layer_types") or [every_layer] * config["num_hidden_layers"]
    ropes = {kind: config["rope_parameters"].get(kind, config["rope_parameters"]) for kind in types}
    for kind, rope in ropes.items():
        require({"layer_types": kind}, layer_types=["full_attention", "sliding_attention"])
        require_scaling(rope)
    return config | {
        "layer_types": types,
        "rope_parameters": ropes,
        "head_dim": config.get("head_dim")
        or config["hidden_size"] // config["num_attention_heads"],
        "activation": ACTIVATIONS[config.get("hidden_activation") or config["hidden_act"]],
    }
