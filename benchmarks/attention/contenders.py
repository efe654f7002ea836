"""Each library's calls for a Work, on the same memory: one for each setting that may be best."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import cupy
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import cukern
from benchmarks import vllm
from benchmarks.attention.work import Work
from benchmarks.measure import Call

Tensors = Mapping[str, Any]


def ours(work: Work, tensors: Tensors) -> Call:
    arrays = {name: cupy.from_dlpack(each) for name, each in tensors.items()}
    options: dict[str, Any] = {"causal": work.causal, "window": work.window}
    return functools.partial(cukern.attention, **arrays, **options, softcap=work.softcap)


def _torch_has(work: Work) -> bool:
    return not (work.window or work.softcap or work.sinks or work.page_size or work.packed)


def _in_torchs_order(tensors: Tensors) -> list[Any]:
    return [tensors[name].transpose(1, 2) for name in "qkv"]


def _sdpa(backend: Any, work: Work, tensors: Tensors) -> list[Call]:
    """Its is_causal lines the queries up with the first keys, so a later turn needs a mask."""
    if not _torch_has(work):
        return []
    arrays, mask = _in_torchs_order(tensors), tensors.get("mask")
    if work.causal and 1 < work.tokens < work.slots:
        seen = torch.ones(work.tokens, work.slots, dtype=torch.bool, device="cuda")
        mask = torch.where(seen.tril(work.slots - work.tokens), 0, -torch.inf).to(work.dtype)
    causal, grouped = work.causal and work.tokens == work.slots, work.heads > work.kv_heads

    def call() -> Any:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                *arrays, mask, is_causal=causal, enable_gqa=grouped
            ).transpose(1, 2)

    return [call]


def _flash_2(work: Work, tensors: Tensors) -> list[Call]:
    """torch's own op for it, which lines the queries up with the last keys."""
    if not _torch_has(work) or work.bias or work.value_width:
        return []
    arrays, op = _in_torchs_order(tensors), torch.ops.aten._scaled_dot_product_flash_attention
    return [lambda: op(*arrays, is_causal=work.causal and work.tokens > 1)[0].transpose(1, 2)]


def _flash_3(work: Work, tensors: Tensors) -> list[Call]:
    """With and without a KV head's query heads packed, and its schedule made ahead."""
    if work.bias:
        return []
    ops = vllm.ops("_vllm_fa3_C", "vllm_flash_attn/_vllm_fa3_C.abi3.so")
    (q, k, v), starts = (tensors[name] for name in "qkv"), tensors.get("starts")
    lengths, longest = tensors["lengths"], (work.tokens, work.slots)
    if starts is not None:
        (q, k, v), lengths, longest = (q[0], k[0], v[0]), starts.diff(), (max(work.packed),) * 2
    rule = work.causal, (work.window or 0) - 1, 0 if work.window else -1

    def schedule(pack: bool | None) -> Any:
        shape = work.heads, work.kv_heads, work.width, v.shape[-1], work.dtype
        sequences = lengths, starts, starts, None, None, None, work.page_size or None, 0
        options = *rule, bool(work.softcap), 0, pack, 0
        return ops.get_scheduler_metadata(len(lengths), *longest, *shape, *sequences, *options)

    def call(pack: bool | None, scheduled: Any) -> Any:
        sequences = starts, starts, None, None, lengths, *longest, tensors.get("pages")
        scores = work.width**-0.5, *rule, work.softcap or 0.0
        options = True, scheduled, 0, pack, 0, tensors.get("sinks"), 1, 0, None
        out = ops.fwd(q, k, v, *[None] * 4, *sequences, *[None] * 8, *scores, *options)[0]
        return out[None] if work.packed else out

    packs = [None, False] if work.heads > work.kv_heads and work.tokens > 64 else [None]
    return [
        functools.partial(call, pack, each) for pack in packs for each in (None, schedule(pack))
    ]


PEERS: dict[str, Callable[[Work, Tensors], list[Call]]] = {
    "FlashAttention-2": _flash_2,
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "FlashAttention-3": _flash_3,
    "torch, efficient": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "torch, math": functools.partial(_sdpa, SDPBackend.MATH),
}
