"""Take one denoising step with FLUX.1's transformer, on cukern and CuPy.

python notebooks/denoise.py flux/transformer before.safetensors after.safetensors --sigmas 1 0.75

Both files have `latents` (batch, rows, columns, 64), as diffusers packs them, and its encoding of
the prompt: `prompt_embeds` (batch, tokens, 4096) and `pooled_prompt_embeds` (batch, 768).
"""

from pathlib import Path

from models.command import errors_in_one_line, parser_for
from models.device import DEVICE, Array
from models.flux import Flux
from models.settings import read_json

import cukern

if __name__ == "__main__":
    parser = parser_for(__doc__, "the transformer's folder, as diffusers saves it")
    parser.add_argument("before")
    parser.add_argument("after")
    parser.add_argument("--sigmas", type=float, nargs=2, default=[1, 0], help="the noise levels")
    parser.add_argument("--guidance", type=float, default=3.5, help="if the model takes one")
    given = parser.parse_args()
    with errors_in_one_line(given.before):
        state: dict[str, Array] = dict(cukern.load_checkpoint(given.before, device=DEVICE))
        names = "latents", "prompt_embeds", "pooled_prompt_embeds"
        latents, text, pooled = (state[name].astype("bfloat16") for name in names)
        batch, rows, columns, channels = latents.shape
    with errors_in_one_line(given.model):
        config = read_json(Path(given.model, "config.json"))
        flux = Flux(config, cukern.load_checkpoint(given.model, device=DEVICE), to=given.to)
        rotation = flux.rotation(text.shape[1], rows, columns)
        prompt = {"text": text, "pooled": pooled, "rotation": rotation, "guidance": given.guidance}
        stepped = flux.step(latents.reshape(batch, -1, channels), *given.sigmas, **prompt)
        cukern.save_checkpoint(given.after, state | {"latents": stepped.reshape(latents.shape)})
