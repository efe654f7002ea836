"""Qwen2.5-VL: from pixels through the vision tower, and into the language model's prompt."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import cukern

from .decoder import Decoder
from .device import DEVICE, Array, progress
from .generator import Generator, Ids
from .layers import Linear, Weight
from .mlp import GatedMLP
from .rope import frequencies, tables
from .settings import ACTIVATIONS, Config, require
from .weights import Weights

Grid = tuple[int, int, int]
"""An image's frames, rows and columns of patches, as `patchify` gives them."""
EPS = 1e-6


class Layout(NamedTuple):
    """The tower sorts the patches by window. A *cell* is the patches that merge into one token."""

    order: Array
    """The cells, window by window."""
    inverse: Array
    window_starts: Array
    image_starts: Array
    positions: Array
    """The row and column of each sorted patch."""


def layout_of(grids: Sequence[Grid], merge: int, window: int) -> Layout:
    """On the host, for windows whose sides have `window` cells."""
    cells = np.array(
        [
            (image, row, column)
            for image, (_, rows, columns) in enumerate(grids)
            for row, column in np.ndindex(rows // merge, columns // merge)
        ]
    )
    windows = np.unique(cells // (1, window, window), axis=0, return_inverse=True)[1]
    order = np.argsort(windows, kind="stable")
    starts = [merge**2 * np.cumsum([0, *np.bincount(each)]) for each in (windows, cells[:, 0])]
    positions = merge * cells[order, None, 1:] + list(np.ndindex(merge, merge))
    return Layout(order, np.argsort(order), starts[0], starts[1], positions.reshape(-1, 2))


class VisionBlock:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.xp, self.heads = weights.xp, config["num_heads"]
        self.norms = [
            weights.rms_norm(f"{name}.norm{n}", EPS, cast_before_weight=True) for n in "12"
        ]
        self.qkv, self.output = (weights.linear(f"{name}.attn.{n}") for n in ("qkv", "proj"))
        self.mlp = GatedMLP(weights, f"{name}.mlp", ACTIVATIONS[config["hidden_act"]])

    def __call__(self, x: Array, starts: Array, **rotary: Any) -> Array:
        heads = self.qkv(x, norm=self.norms[0]).reshape(1, len(x), 3 * self.heads, -1)
        q_and_k = heads[:, :, : 2 * self.heads]
        cukern.rotary(q_and_k, **rotary, out=q_and_k)
        attended = cukern.attention(*self.xp.split(heads, 3, axis=2), causal=False, starts=starts)
        x = self.output(attended.reshape(x.shape), residual=x)
        return self.mlp(x, self.norms[1], residual=x)


class Tower:
    """`config`, `tensors` and `adapter` are the whole model's."""

    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, Weight],
        device: str = DEVICE,
        adapter: Mapping[str, Array] | None = None,
    ) -> None:
        if (kind := config["model_type"]) != "qwen2_5_vl":
            raise NotImplementedError(f"an image for model_type = {kind!r} is not implemented")
        weights = Weights(tensors, config.get("dtype"), device)
        weights.add(adapter or {})
        weights.keep(r"(model\.)?visual\.")
        self.config = config = config["vision_config"]
        require(config, hidden_act=[*ACTIVATIONS])
        kernel = weights.take("patch_embed.proj.weight")  # a convolution that steps by its size
        self.xp, self.dtype = weights.xp, weights.dtype
        self.embed = Linear(kernel.reshape(len(kernel), -1))
        self.blocks = [VisionBlock(config, weights, f"blocks.{i}") for i in range(config["depth"])]
        self.last_norm = weights.rms_norm("merger.ln_q", EPS, cast_before_weight=True)
        self.merge = weights.linear("merger.mlp.0", activation="gelu")
        self.project = weights.linear("merger.mlp.2")
        weights.require_all_used()

        theta = config.get("rope_parameters", {}).get("rope_theta", 10_000)
        speeds = frequencies(theta, config["hidden_size"] // config["num_heads"] // 2)
        self.axes = [0] * len(speeds) + [1] * len(speeds)
        self.speeds = np.tile(speeds, 2)

    def prepare(self, grids: Sequence[Grid]) -> tuple[Layout, list[Array]]:
        """All that depends on the images' sizes, on the device: their layout and rotary tables."""
        merge, side = self.config["spatial_merge_size"], self.config["patch_size"]
        layout = layout_of(grids, merge, self.config["window_size"] // (merge * side))
        return Layout(*map(self.xp.asarray, layout)), tables(self.speeds, np.max(grids), self.xp)

    def __call__(self, patches: Array, layout: Layout, angles: list[Array]) -> Array:
        """A token for each cell. Nothing here waits for the GPU."""
        cells, (cos, sin) = len(layout.order), angles
        rotary = {"cos": cos, "sin": sin, "positions": layout.positions, "axes": self.axes}
        x = cukern.embedding(self.embed(patches).reshape(cells, -1), layout.order)
        x = x.reshape(len(patches), -1)
        for index, block in enumerate(progress(self.blocks, "looking", self.xp is np)):
            sees_all = index in self.config["fullatt_block_indexes"]
            x = block(x, layout.image_starts if sees_all else layout.window_starts, **rotary)
        x = cukern.rms_norm(x, **self.last_norm._asdict()).reshape(cells, -1)
        return cukern.embedding(self.project(self.merge(x)), layout.inverse)


def read_preprocessor(folder: Path) -> Config:
    from transformers import Qwen2VLImageProcessorPil

    settings = Qwen2VLImageProcessorPil.from_pretrained(folder).to_dict()
    require(settings, do_resize=[True], do_rescale=[True], do_normalize=[True])
    require(settings, resample=[3], rescale_factor=[1 / 255])  # 3 is Pillow's BICUBIC
    return dict(settings)


def patches_of(images: Sequence[Array], settings: Config, dtype: Any) -> tuple[Array, list[Grid]]:
    """For uint8 images of shape (height, width, 3), and a preprocessor's settings."""
    sides = {name: settings[name] for name in ("patch_size", "merge_size")}
    least, most = settings["size"]["shortest_edge"], settings["size"]["longest_edge"]
    sizes = [
        cukern.fit_size(*x.shape[:2], min_pixels=least, max_pixels=most, **sides) for x in images
    ]
    return cukern.patchify(
        list(images),
        mean=settings["image_mean"],
        std=settings["image_std"],
        temporal_patch_size=settings["temporal_patch_size"],
        size=sizes,
        dtype=dtype,
        **sides,
    )


class VisionGenerator(Generator):
    """One sequence that has images. A token's position has three axes: time, row and column."""

    def __init__(
        self,
        decoder: Decoder,
        tower: Tower,
        patches: Array,
        grids: Sequence[Grid],
        slots: int = 2048,
    ) -> None:
        super().__init__(decoder, 1, slots)
        merge, self.image_id = tower.config["spatial_merge_size"], decoder.config["image_token_id"]
        self.features = tower(patches, *tower.prepare(grids))
        self.shapes = [(1, rows // merge, columns // merge) for _, rows, columns in grids]
        rope = decoder.config["rope_parameters"]["full_attention"]
        self.axes = np.repeat(range(3), rope["mrope_section"]).tolist()
        self.positions = self.xp.empty((slots, 3), np.int64)
        self.image_slots = np.empty(0, np.int64)

    def expand(self, ids: Ids) -> list[int]:
        """A prompt that has one placeholder for each image, with one for each of their cells."""
        if (found := list(ids).count(self.image_id)) != len(self.shapes):
            raise ValueError(f"expected {len(self.shapes)} image tokens, got {found}")
        counts = np.ones(len(ids), int)
        counts[np.equal(ids, self.image_id)] = np.prod(self.shapes, axis=1)
        return list(np.repeat(ids, counts).tolist())

    def read(self, prompts: Sequence[Ids]) -> Array:
        self.image_slots = np.flatnonzero(np.equal(prompts[0], self.image_id))
        self.positions[...] = self.xp.asarray(self._positions())
        return super().read(prompts)

    def embed(self, ids: np.ndarray, slots: np.ndarray) -> Array:
        x, is_new = super().embed(ids, slots), self.image_slots >= slots[0, 0]
        x[0, self.image_slots[is_new] - slots[0, 0]] = self.features[np.flatnonzero(is_new)]
        return x

    def locate(self, slots: Array) -> dict[str, Any]:
        return {"positions": self.positions.take(slots, axis=0), "axes": self.axes, "slots": slots}

    def _positions(self) -> np.ndarray:
        """Of every slot. Text counts up on all axes alike, and an image spreads from its start."""
        count = max(self.slots, self.image_slots[-1] + 1)
        positions = np.repeat(np.arange(count)[:, None], 3, axis=1)
        firsts = itertools.accumulate(np.prod(self.shapes, axis=1)[:-1], initial=0)
        for first, shape in zip(self.image_slots[list(firsts)], self.shapes, strict=True):
            cells = np.array(list(np.ndindex(shape)))
            positions[first : first + len(cells)] = positions[first] + cells
            positions[first + len(cells) :] -= len(cells) - max(shape)
        return positions[: self.slots]
