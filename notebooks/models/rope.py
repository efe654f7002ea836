"""The tables of rotary position embedding, with linear, Llama 3's and YaRN's scaling."""

from typing import Any

import numpy as np

from .device import Array
from .settings import Config, require


def frequencies(theta: float, width: int) -> np.ndarray:
    """The angle by which each pair of a head turns from one position to the next."""
    return np.asarray(theta ** -(np.arange(0, width, 2) / width))


def tables(speeds: np.ndarray, positions: int, xp: Any, gain: float = 1) -> list[Array]:
    angles = np.outer(np.arange(positions), speeds)
    return [xp.asarray((gain * wave(angles)).astype(np.float32)) for wave in (np.cos, np.sin)]


def require_scaling(rope: Config) -> None:
    require(rope, rope_type=["default", "linear", "llama3", "yarn"], partial_rotary_factor=[1])
    require(rope, mscale=[None], mscale_all_dim=[None])


def scaled_tables(rope: Config, width: int, positions: int, xp: Any) -> list[Array]:
    """For a config's `rope_parameters`. Each scaling slows some pairs, by up to its `factor`."""
    speeds, gain = frequencies(rope["rope_theta"], width), 1.0
    if rope["rope_type"] == "linear":
        speeds /= rope["factor"]
    elif rope["rope_type"] == "llama3":  # by a pair's turns within the trained context
        turns = speeds * rope["original_max_position_embeddings"] / (2 * np.pi)
        bounds = rope["low_freq_factor"], rope["high_freq_factor"]
        speeds *= np.interp(turns, bounds, (1 / rope["factor"], 1))
    elif rope["rope_type"] == "yarn":  # by a pair's number; it also sharpens the attention
        speeds *= np.interp(
            np.arange(len(speeds)), _yarn_ramp(rope, width), (1, 1 / rope["factor"])
        )
        gain = rope.get("attention_factor") or 1 + 0.1 * np.log(max(rope["factor"], 1))
    return tables(speeds, positions, xp, gain)


def _yarn_ramp(rope: Config, width: int) -> tuple[float, float]:
    """The pairs that turn `beta_fast` and `beta_slow` times within the trained context."""
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    speeds = 2 * np.pi * turns / rope["original_max_position_embeddings"]
    first, last = -width / 2 * np.log(speeds) / np.log(rope["rope_theta"])
    if rope.get("truncate", True):
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return first, max(last, first + 1e-3)
