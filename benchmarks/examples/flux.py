"""FLUX.1's transformer in NF4, for an image of 1024 x 1024 and a prompt of 512 tokens."""

import functools
import sys

import cupy
import diffusers
import torch
from models.flux import Flux

from benchmarks.examples import shared
from benchmarks.measure import near, random

SIDE, TEXT = 64, 512
SIGMA, GUIDANCE = 0.5, 4.0  # diffusers rounds them to bfloat16, and then their thousandfolds


def rows() -> list[list[str]]:
    print("measuring FLUX", file=sys.stderr)
    theirs = shared.random_model(lambda: diffusers.FluxTransformer2DModel(guidance_embeds=True))
    ours = Flux(theirs.config, shared.to_nf4(theirs))
    inputs = random(1, SIDE**2, 64), random(1, TEXT, 4096), random(1, 768)
    latents, text, pooled = map(cupy.from_dlpack, inputs)
    rotation = ours.rotation(TEXT, SIDE, SIDE)
    call = functools.partial(ours.velocity, latents, text, pooled, rotation, SIGMA, GUIDANCE)

    positions = torch.from_dlpack(rotation.positions).float()
    sigma, guidance = torch.tensor([[SIGMA], [GUIDANCE]], device="cuda")
    step = functools.partial(theirs, *inputs, sigma, positions[TEXT:], positions[:TEXT], guidance)
    near(0.05)(step().sample, call())
    return shared.compared(call, shared.peer_times("diffusers with bitsandbytes", step))
