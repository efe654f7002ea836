"""Qwen2.5-VL's vision tower on a 1080p image, from its patches to its tokens."""

import functools
import sys
from typing import Any

import cupy
import torch
import transformers
from models.qwen_vl import Tower, patches_of
from transformers import vision_utils
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionTransformerPretrainedModel,
)

from benchmarks import vllm
from benchmarks.examples import shared
from benchmarks.measure import near

PREPROCESSOR = {"patch_size": 14, "merge_size": 2, "temporal_patch_size": 2}
PIXELS = {"image_mean": 0.5, "image_std": 0.25, "size": {"shortest_edge": 1, "longest_edge": 2**24}}


def _flash_3(_: Any, *heads: Any, scaling: float, **more: Any) -> tuple[Any, None]:
    """vLLM's build of FlashAttention-3, as one of transformers' attention functions."""
    ops = vllm.ops("_vllm_fa3_C", "vllm_flash_attn/_vllm_fa3_C.abi3.so")
    starts, longest = more["cu_seq_lens_q"], more["max_length_q"]
    sequences = starts, starts, None, None, starts.diff(), longest, longest, None
    options = scaling, False, -1, -1, 0.0, True, None, 0, None, 0, None, 1, 0, None
    q, k, v = (each[0].transpose(0, 1) for each in heads)
    return ops.fwd(q, k, v, *[None] * 4, *sequences, *[None] * 8, *options)[0], None


def _their_layout(grid: Any) -> dict[str, Any]:
    """What their tower would work out on the host, which a graph does not allow."""
    order, starts = vision_utils.get_vision_window_index(grid, 2, 112, 14)
    return {
        "position_ids": vision_utils.get_vision_position_ids(grid, 2),
        "cu_seqlens": vision_utils.get_vision_cu_seqlens(grid),
        "max_seqlen": int(grid.prod()),
        "window_index": order.cuda(),
        "cu_window_seqlens": starts,
        "max_window_seqlen": 64,
    }


def rows() -> list[list[str]]:
    print("measuring Qwen2.5-VL's tower", file=sys.stderr)
    config = transformers.Qwen2_5_VLConfig(vision_config={"hidden_size": 1280}, dtype="bfloat16")
    theirs = shared.random_model(
        lambda: Qwen2_5_VisionTransformerPretrainedModel(config.vision_config)
    )
    ours = Tower(config.to_dict(), {f"visual.{n}": x for n, x in shared.tensors_of(theirs).items()})
    image = cupy.random.randint(256, size=(1080, 1920, 3)).astype("uint8")
    patches, grids = patches_of([image], PREPROCESSOR | PIXELS, "bfloat16")
    call = functools.partial(ours, patches, *ours.prepare(grids))

    grid, peers = torch.tensor(grids, device="cuda"), {}
    step = functools.partial(theirs, torch.from_dlpack(patches), grid)
    near(0.05)(step().pooler_output, call())
    peers["transformers with SDPA, eager"] = shared.time_after_pause(step)
    transformers.AttentionInterface.register("vllm_flash_3", _flash_3)
    theirs.config._attn_implementation = "vllm_flash_3"
    step = functools.partial(step, **_their_layout(grid))
    near(0.05)(step().pooler_output, call())
    peers["transformers with FlashAttention-3, graph"] = shared.time_after_pause(
        shared.torch_graph(step)
    )
    return shared.compared(call, peers)
