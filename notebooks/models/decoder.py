"""A language model's layers, for every family in families.py."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import cukern

from .device import DEVICE, Array, progress
from .families import FAMILIES, GGUF_NAMES, NAMES, VISION, Family, text_config
from .layers import Layer, Linear, Weight
from .mlp import GatedMLP, Mixture
from .rope import scaled_tables
from .settings import Config
from .weights import Weights


class Cache(NamedTuple):
    """What a block's attention keeps between steps."""

    keys: Array
    values: Array
    cos: Array
    sin: Array


class Block:
    def __init__(self, config: Config, family: Family, weights: Weights, index: int) -> None:
        name, self.xp = f"layers.{index}", weights.xp
        self.heads, self.width = config["num_attention_heads"], config["head_dim"]

        def norm(part: str) -> cukern.RMSNorm:
            return _norm(config, family, weights, f"{name}.{part}")

        self.first_norm = norm("input_layernorm")
        self.qkv = weights.linear(*(f"{name}.self_attn.{each}_proj" for each in "qkv"))
        self.output = weights.linear(f"{name}.self_attn.o_proj")
        self.head_norms: dict[str, Any] = {
            n: norm(f"self_attn.{n}") for n in ("q_norm", "k_norm") if family.head_norms
        }
        is_sliding = config["layer_types"][index] == "sliding_attention"
        self.scoring = {
            "scale": config.get("query_pre_attn_scalar", self.width) ** -0.5,
            "window": config["sliding_window"] if is_sliding else None,
            "softcap": config["attn_logit_softcapping"] if family.caps_scores else None,
            "sinks": weights.take(f"{name}.self_attn.sinks") if family.sinks else None,
        }

        self.mlp: GatedMLP | Mixture
        if f"{name}.mlp.gate.weight" in weights:
            activation = family.expert_activation or config["activation"]
            self.mlp = Mixture(weights, f"{name}.mlp", activation, config)
        else:
            self.mlp = GatedMLP(weights, f"{name}.mlp", config["activation"])
        self.second_norm = norm(f"{_second_norm(family)}_layernorm")
        posts = ("attention", "feedforward") if family.post_norms else ()
        self.post_norms = [_with_shift_added(norm(f"post_{each}_layernorm")) for each in posts]

    def __call__(self, x: Array, cache: Cache, lengths: Array, **rotary: Any) -> Array:
        keys, values, cos, sin = cache
        heads = self.qkv(x, norm=self.first_norm).reshape(*x.shape[:2], -1, self.width)
        if len(x) == 1:  # for a batch, attention keeps memory busy
            self.mlp.prefetch()
        q, k, v = self.xp.split(heads, [self.heads, self.heads + keys.shape[2]], axis=2)
        q = cukern.rotary_append(
            q, k, v, cos, sin, k_cache=keys, v_cache=values, **rotary, **self.head_norms
        )
        attended = cukern.attention(q, keys, values, lengths, **self.scoring)
        attended = attended.reshape(*x.shape[:2], -1)
        if not self.post_norms:
            x = self.output(attended, residual=x)
            return self.mlp(x, self.second_norm, residual=x)
        x = _add_normed(x, self.output(attended), self.post_norms[0])
        return _add_normed(x, self.mlp(x, self.second_norm), self.post_norms[1])


class Decoder:
    """`config` is as transformers gives it. `to` quantizes the layers that are still plain."""

    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, Weight],
        device: str = DEVICE,
        to: str | None = None,
        adapter: Mapping[str, Array] | None = None,
    ) -> None:
        self.config = config = text_config(config)
        family, is_gguf = FAMILIES[config["model_type"]], "token_embd.weight" in tensors
        self.interleaved = is_gguf and family.interleaved_in_gguf
        weights = Weights(tensors, config.get("dtype"), device, to)
        if is_gguf:
            weights.rename(GGUF_NAMES | {"ffn_norm": f"{_second_norm(family)}_layernorm"})
            family = family._replace(weight_shift=0)  # llama.cpp has added it
        if adapter:
            weights.add(_interleaved(adapter, config["head_dim"]) if self.interleaved else adapter)
        weights.rename(NAMES)
        weights.skip(*VISION)

        if config["tie_word_embeddings"] and "embed_tokens.weight" not in weights:
            weights.rename({r"^lm_head\.weight": "embed_tokens.weight"})  # it may have either name
        self.table = weights.take("embed_tokens.weight")
        self.xp, self.dtype = weights.xp, weights.dtype
        gain = np.array(config["hidden_size"] ** 0.5, self.dtype)
        self.gain = self.xp.asarray(gain) if family.scales_embeddings else None
        layers = progress(range(config["num_hidden_layers"]), "loading", self.xp is np)
        self.blocks = [Block(config, family, weights, index) for index in layers]
        self.last_norm = _norm(config, family, weights, "norm")
        is_tied = config["tie_word_embeddings"] and "lm_head.weight" not in weights
        self.head: Layer = Linear(self.table) if is_tied else weights.linear("lm_head", plain=True)
        weights.require_all_used()

    def caches(self, batch: int, slots: int) -> list[Cache]:
        config, width = self.config, self.config["head_dim"]
        ropes = config["rope_parameters"]
        tables = functools.cache(lambda kind: scaled_tables(ropes[kind], width, slots, self.xp))
        shape = 2, batch, config["num_key_value_heads"], slots, width  # a head's slots lie together
        return [
            Cache(*self.xp.empty(shape, self.dtype).swapaxes(2, 3), *tables(kind))
            for kind in config["layer_types"]
        ]

    def embed(self, ids: Array) -> Array:
        x = cukern.embedding(self.table, ids, dtype=self.dtype)
        return x if self.gain is None else x * self.gain

    def forward(self, x: Array, caches: list[Cache], lengths: Array, **rotary: Any) -> Array:
        """Adds (batch, tokens, hidden) to the caches, and gives the last hidden states.

        `rotary` has the tokens' `positions`, for `rotary_append`. Nothing here waits for the GPU.
        """
        blocks = progress(self.blocks, "reading", self.xp is np and x.shape[1] > 1)
        for block, cache in zip(blocks, caches, strict=True):
            x = block(x, cache, lengths, interleaved=self.interleaved, **rotary)
        return cukern.rms_norm(x, **self.last_norm._asdict())

    def logits(self, hidden: Array) -> Array:
        logits, cap = self.head(hidden), self.config.get("final_logit_softcapping")
        return cap * self.xp.tanh(logits.astype(np.float32) / cap) if cap else logits


def _norm(config: Config, family: Family, weights: Weights, name: str) -> cukern.RMSNorm:
    options = {"weight_shift": family.weight_shift, "cast_before_weight": family.cast_before_weight}
    return weights.rms_norm(name, config["rms_norm_eps"], **options)


def _second_norm(family: Family) -> str:
    return "pre_feedforward" if family.post_norms else "post_attention"


def _with_shift_added(norm: cukern.RMSNorm) -> cukern.RMSNorm:
    weight: Array = norm.weight
    return cukern.RMSNorm(weight.astype(np.float32) + norm.weight_shift, norm.eps)


def _add_normed(x: Array, y: Array, norm: cukern.RMSNorm) -> Array:
    return cukern.scale_add(cukern.rms_norm(y, eps=norm.eps), norm.weight, x)


def _interleaved(adapter: Mapping[str, Array], width: int) -> dict[str, Array]:
    """With the rows of its q and k in llama.cpp's order."""
    return dict(adapter) | {
        name: b.reshape(-1, 2, width // 2, b.shape[1]).swapaxes(1, 2).reshape(b.shape)
        for name, b in adapter.items()
        if name.endswith(("q_proj.lora_B.weight", "k_proj.lora_B.weight"))
    }
