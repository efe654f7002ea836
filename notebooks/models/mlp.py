"""A block's second half: a gated MLP, or a mixture of them."""

from typing import Any

import cukern

from .device import Array
from .layers import Weight, is_quantized, joined
from .settings import Config
from .weights import Weights


class GatedMLP:
    def __init__(self, weights: Weights, name: str, activation: str) -> None:
        gate, up, down = (f"{name}.{each}_proj" for each in ("gate", "up", "down"))
        self.gate_up = weights.linear(gate, up, activation=activation, gated=True)
        self.down = weights.linear(down)

    def __call__(self, x: Array, norm: cukern.RMSNorm, residual: Array | None = None) -> Array:
        return self.down(self.gate_up(x, norm=norm), residual=residual)

    def prefetch(self) -> None:
        self.gate_up.prefetch()


class Mixture:
    def __init__(self, weights: Weights, name: str, activation: str, config: Config) -> None:
        self.k, self.normalize = config["num_experts_per_tok"], config.get("norm_topk_prob", True)
        self.router = weights.linear(f"{name}.gate", plain=True)
        name, count = f"{name}.experts", self.router.rows
        if f"{name}.gate_up_proj.weight" in weights:
            parts = _fused_experts(weights, name, transposed=config["model_type"] == "gpt_oss")
        else:
            parts = _separate_experts(weights, name, count)
        bias = weights.bias(f"{name}.down_proj")
        self.experts = cukern.Experts(**parts, activation=activation, down_bias=bias)

    def __call__(self, x: Array, norm: cukern.RMSNorm, residual: Array | None = None) -> Array:
        x = cukern.rms_norm(x, **norm._asdict())
        routing = cukern.route(self.router(x), self.k, normalize=self.normalize)
        return self.experts(x, *routing, residual=residual)

    def prefetch(self) -> None:
        """Nothing: the experts are not chosen yet."""


def _fused_experts(weights: Weights, name: str, transposed: bool) -> dict[str, Any]:
    """One tensor has every expert's gate and up rows. gpt-oss stores plain ones transposed."""

    def stack(part: str) -> Weight:
        weight = weights.take(f"{name}.{part}_proj.weight")
        if transposed and not is_quantized(weight):
            weight = weight.swapaxes(1, 2).copy()
        return weights.quantized(weight)

    bias = weights.bias(f"{name}.gate_up_proj")
    return {"gate_up": stack("gate_up"), "down": stack("down"), "gate_up_bias": bias}


def _separate_experts(weights: Weights, name: str, count: int) -> dict[str, Any]:
    """Gate and up rows are apart: in a tensor for each expert, or as in GGUF in one for all."""

    def matrices(part: str) -> list[Weight]:
        if f"{name}.{part}_proj.weight" in weights:
            stack = weights.take(f"{name}.{part}_proj.weight")
            return [stack[expert] for expert in range(count)]
        return [weights.take(f"{name}.{expert}.{part}_proj.weight") for expert in range(count)]

    pairs = zip(matrices("gate"), matrices("up"), strict=True)
    biases = [weights.bias(f"{name}.{part}_proj") for part in ("gate", "up")]
    return {
        "gate_up": [weights.quantized(joined(pair, weights.xp)) for pair in pairs],
        "down": [weights.quantized(each) for each in matrices("down")],
        "gate_up_bias": None if biases[0] is None else weights.xp.concatenate(biases, axis=1),
        "interleaved": False,
    }
