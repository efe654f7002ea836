"""FLUX.1's transformer, from a checkpoint as diffusers saves it, and a denoising step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import cukern

from .device import DEVICE, Array, progress
from .layers import Weight
from .rope import frequencies, tables
from .settings import Config, require
from .weights import Weights

EPS = 1e-6


def modulated(x: Array, shift: Array, scale: Array) -> Array:
    return cukern.layer_norm(x, scale, shift, eps=EPS, weight_shift=1)


class Rotation(NamedTuple):
    """A token's position has three axes. The text's are all 0, and a latent's (0, row, column)."""

    cos: Array
    sin: Array
    positions: Array
    axes: list[int]

    def of(self, tokens: slice) -> "Rotation":
        return self._replace(positions=self.positions[tokens])


class Projection:
    """The q, k and v of one stream of tokens."""

    def __init__(self, weights: Weights, layers: str, norms: str) -> None:
        self.xp, self.qkv = weights.xp, weights.linear(*map(layers.format, "qkv"))
        self.norms = [weights.rms_norm(norms.format(n), EPS, cast_before_weight=True) for n in "qk"]

    def __call__(self, x: Array, rotation: Rotation, out: Array) -> None:
        self.qkv(x, out=out)
        heads = out.reshape(*x.shape[:2], -1, 2 * len(rotation.axes))
        for part, norm in zip(self.xp.split(heads, 3, axis=2), self.norms, strict=False):
            cukern.rotary(part, **rotation._asdict(), interleaved=True, norm=norm, out=part)


class Stream:
    """The layers that a double block has for the text, or for the image."""

    def __init__(self, weights: Weights, name: str, is_text: bool) -> None:
        qkv, norms, output, suffix = ("to_{}", "norm_{}", "to_out.0", "")
        if is_text:
            qkv, norms, output, suffix = ("add_{}_proj", "norm_added_{}", "to_add_out", "_context")
        self.modulation = weights.linear(f"{name}.norm1{suffix}.linear")
        self.project = Projection(weights, f"{name}.attn.{qkv}", f"{name}.attn.{norms}")
        self.output = weights.linear(f"{name}.attn.{output}")
        self.up = weights.linear(f"{name}.ff{suffix}.net.0.proj", activation="gelu_tanh")
        self.down = weights.linear(f"{name}.ff{suffix}.net.2")

    def update(self, x: Array, attended: Array, terms: list[Array]) -> None:
        attention_gate, shift, scale, mlp_gate = terms
        cukern.scale_add(self.output(attended), attention_gate, x, out=x)
        cukern.scale_add(self.down(self.up(modulated(x, shift, scale))), mlp_gate, x, out=x)


class DoubleBlock:
    """Text and image have layers of their own, and attend together."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.xp, self.streams = weights.xp, [Stream(weights, name, each) for each in (True, False)]

    def __call__(self, x: Array, condition: Array, rotation: Rotation, text_tokens: int) -> None:
        parts = slice(text_tokens), slice(text_tokens, None)
        terms = [self.xp.split(each.modulation(condition), 6, axis=-1) for each in self.streams]
        qkv = self.xp.empty((*x.shape[:2], 3 * x.shape[2]), x.dtype)
        for stream, part, own in zip(self.streams, parts, terms, strict=True):
            stream.project(modulated(x[:, part], *own[:2]), rotation.of(part), out=qkv[:, part])
        heads = qkv.reshape(*x.shape[:2], -1, 2 * len(rotation.axes))
        attended = cukern.attention(*self.xp.split(heads, 3, axis=2), causal=False).reshape(x.shape)
        for stream, part, own in zip(self.streams, parts, terms, strict=True):
            stream.update(x[:, part], attended[:, part], own[2:])


class SingleBlock:
    """Attention and the MLP run side by side on all tokens, and share their last layer."""

    def __init__(self, weights: Weights, name: str) -> None:
        self.xp, self.modulation = weights.xp, weights.linear(f"{name}.norm.linear")
        self.project = Projection(weights, f"{name}.attn.to_{{}}", f"{name}.attn.norm_{{}}")
        self.up = weights.linear(f"{name}.proj_mlp", activation="gelu_tanh")
        self.output = weights.linear(f"{name}.proj_out")

    def __call__(self, x: Array, condition: Array, rotation: Rotation, text_tokens: int) -> None:
        shift, scale, gate = self.xp.split(self.modulation(condition), 3, axis=-1)
        *tokens, hidden = x.shape
        normed = modulated(x, shift, scale)
        qkv = self.xp.empty((*tokens, 3 * hidden), x.dtype)
        both = self.xp.empty((*tokens, hidden + self.up.rows), x.dtype)  # the last layer's input
        self.project(normed, rotation, out=qkv)
        q, k, v = self.xp.split(qkv.reshape(*tokens, -1, 2 * len(rotation.axes)), 3, axis=2)
        cukern.attention(q, k, v, causal=False, out=both[..., :hidden].reshape(q.shape))
        self.up(normed, out=both[..., hidden:])
        cukern.scale_add(self.output(both), gate, x, out=x)


class Flux:
    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, Weight],
        device: str = DEVICE,
        to: str | None = None,
        dtype: Any = "bfloat16",
    ) -> None:
        require(config, _class_name=["FluxTransformer2DModel"], patch_size=[1])
        weights = Weights(tensors, dtype, device, to)
        self.xp, self.dtype = weights.xp, np.dtype(dtype)
        self.widths = config.get("axes_dims_rope", (16, 56, 56))
        self.time_speeds = self.xp.asarray(1000 * frequencies(10_000, 256))
        self.embedders = {
            kind: (
                weights.linear(f"time_text_embed.{kind}_embedder.linear_1", activation="silu"),
                weights.linear(f"time_text_embed.{kind}_embedder.linear_2"),
            )
            for kind in ("timestep", "text", *["guidance"] * config.get("guidance_embeds", False))
        }
        self.embed_text, self.embed_image = map(weights.linear, ("context_embedder", "x_embedder"))
        self.blocks: list[DoubleBlock | SingleBlock] = [
            *(DoubleBlock(weights, f"transformer_blocks.{i}") for i in range(config["num_layers"])),
            *(
                SingleBlock(weights, f"single_transformer_blocks.{i}")
                for i in range(config["num_single_layers"])
            ),
        ]
        self.modulation, self.output = map(weights.linear, ("norm_out.linear", "proj_out"))
        weights.require_all_used()

    def rotation(self, text_tokens: int, rows: int, columns: int) -> Rotation:
        """For an image of so many packed latents, each of which covers 16 x 16 pixels."""
        positions = np.array([(0, 0, 0)] * text_tokens + list(np.ndindex(1, rows, columns)))
        speeds = np.concatenate([frequencies(10_000, width) for width in self.widths])
        axes = [axis for axis, width in enumerate(self.widths) for _ in range(width // 2)]
        cos, sin = tables(speeds, max(rows, columns), self.xp)
        return Rotation(cos, sin, self.xp.asarray(positions), axes)

    def velocity(
        self,
        latents: Array,
        text: Array,
        pooled: Array,
        rotation: Rotation,
        sigma: float,
        guidance: float = 3.5,
    ) -> Array:
        """For latents (batch, rows * columns, 64) at the noise level `sigma`, from 1 down to 0.

        `text` is T5's hidden states, and `pooled` CLIP's vector. Nothing here waits for the GPU.
        """
        inputs = {
            "timestep": self._waves(sigma),
            "guidance": self._waves(guidance),
            "text": pooled[:, None],
        }
        parts = [last(first(inputs[kind])) for kind, (first, last) in self.embedders.items()]
        condition = cukern.activate(sum(parts[1:], parts[0]), "silu")

        batch, text_tokens, _ = text.shape
        x = self.xp.empty((batch, len(rotation.positions), self.embed_text.rows), self.dtype)
        self.embed_text(text, out=x[:, :text_tokens])
        self.embed_image(latents, out=x[:, text_tokens:])
        for block in progress(self.blocks, "denoising", self.xp is np):
            block(x, condition, rotation, text_tokens)
        scale, shift = self.xp.split(self.modulation(condition), 2, axis=-1)
        return self.output(modulated(x[:, text_tokens:], shift, scale))

    def step(self, latents: Array, sigma: float, next_sigma: float, **prompt: Any) -> Array:
        """One Euler step of the flow. `prompt` has the other arguments of `velocity`."""
        change = self.xp.full(latents.shape[-1], next_sigma - sigma, np.float32)
        return cukern.scale_add(self.velocity(latents, sigma=sigma, **prompt), change, latents)

    def _waves(self, value: float) -> Array:
        angles = value * self.time_speeds
        waves = self.xp.concatenate([self.xp.cos(angles), self.xp.sin(angles)])
        return waves.astype(np.float32).astype(self.dtype)
