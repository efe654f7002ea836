"""FLUX's transformer, against diffusers."""

import numpy as np
import pytest
from models.device import captured
from models.flux import Flux
from models.settings import read_json
from safetensors.numpy import save_file

import cukern
from cukern.testing.data import random_floats
from tests.support import assert_same_bits, get, put
from tests.support.models import command, distances, randomized

pytestmark = pytest.mark.interop

SMALL = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2}
SMALL |= {"joint_attention_dim": 192, "pooled_projection_dim": 64}
ROWS, COLUMNS, TEXT = 9, 7, 11
SIGMAS, GUIDANCE = (0.75, 0.5), 3.5


def saved(folder, nf4, guided=True):
    """In float32. If the checkpoint is bitsandbytes' NF4, the model has its decoded weights."""
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    from diffusers import FluxTransformer2DModel

    model = randomized(FluxTransformer2DModel(**SMALL, guidance_embeds=guided))
    tensors = model.state_dict()
    for name, layer in model.named_modules():
        if nf4 and isinstance(layer, torch.nn.Linear):
            codes, state = quantize_4bit(layer.weight, quant_type="nf4", compress_statistics=True)
            tensors |= {f"{name}.weight.{key}": each for key, each in state.as_dict(True).items()}
            tensors[f"{name}.weight"] = codes
            layer.weight.copy_(dequantize_4bit(codes, state))
    model.save_config(folder)
    save_file(
        {name: each.numpy() for name, each in tensors.items()},
        folder / "diffusion_pytorch_model.safetensors",
    )
    return model


def inputs(batch):
    shapes = {"latents": (ROWS * COLUMNS, 64), "text": (TEXT, 192), "pooled": (64,)}
    return {name: random_floats((batch, *shape), seed=len(name)) for name, shape in shapes.items()}


def their_velocity(model, latents, text, pooled):
    import torch

    arrays = [torch.tensor(each.astype(np.float32)) for each in (latents, text, pooled)]
    sigma, guidance = (torch.full((len(text),), each) for each in (SIGMAS[0], GUIDANCE))
    positions = torch.cartesian_prod(*map(torch.arange, (1, ROWS, COLUMNS))), torch.zeros(TEXT, 3)
    return model(*arrays, sigma, *positions, guidance if model.config.guidance_embeds else None)[
        0
    ].numpy()


def loaded(folder, xp, device, dtype, batch):
    tensors = cukern.load_checkpoint(folder, device=device)
    flux = Flux(read_json(folder / "config.json"), tensors, device, dtype=dtype)
    arrays = {name: put(xp, each.astype(dtype)) for name, each in inputs(batch).items()}
    return flux, arrays | {"rotation": flux.rotation(TEXT, ROWS, COLUMNS), "guidance": GUIDANCE}


@pytest.mark.parametrize(
    ("nf4", "guided", "batch", "dtype", "most"),
    [
        (False, True, 2, "float32", 1e-4),
        (False, False, 1, "float32", 1e-4),
        (True, True, 1, "float32", 1e-4),
        (True, True, 1, "bfloat16", 0.04),
        (True, False, 2, "bfloat16", 0.04),
    ],
)
def test_the_velocity(tmp_path, xp, device, nf4, guided, batch, dtype, most):
    expected = their_velocity(saved(tmp_path, nf4, guided), **inputs(batch))
    flux, arguments = loaded(tmp_path, xp, device, dtype, batch)
    assert distances(flux.velocity(sigma=SIGMAS[0], **arguments), expected).max() < most


@pytest.mark.gpu
def test_a_step_in_a_graph(tmp_path, cupy):
    saved(tmp_path, nf4=True)
    flux, arguments = loaded(tmp_path, cupy, "cuda", "bfloat16", 1)
    latents, results = arguments.pop("latents"), []
    replay = captured(lambda: results.append(flux.step(latents, *SIGMAS, **arguments)))
    replay()
    assert_same_bits(results[0], get(flux.step(latents, *SIGMAS, **arguments)))


def test_the_command(tmp_path):
    import torch
    from diffusers import FlowMatchEulerDiscreteScheduler

    given, (before, after) = inputs(1), (tmp_path / f"{each}.safetensors" for each in "ab")
    velocity = their_velocity(saved(tmp_path / "flux", nf4=True), **given)
    (scheduler := FlowMatchEulerDiscreteScheduler()).set_timesteps(sigmas=list(SIGMAS))
    latents = torch.tensor(given["latents"].astype(np.float32))
    expected = scheduler.step(torch.tensor(velocity), scheduler.timesteps[0], latents)[0]

    state = {"prompt_embeds": given["text"], "pooled_prompt_embeds": given["pooled"]}
    cukern.save_checkpoint(
        before, state | {"latents": given["latents"].reshape(1, ROWS, COLUMNS, 64)}
    )
    done = command("denoise.py", tmp_path / "flux", before, after, "--sigmas", *map(str, SIGMAS))
    assert done.returncode == 0, done.stderr
    assert (
        distances(cukern.load_checkpoint(after)["latents"].reshape(1, -1, 64), expected).max()
        < 0.02
    )
