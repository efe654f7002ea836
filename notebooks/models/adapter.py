"""A LoRA adapter as PEFT saves it."""

import numpy as np

import cukern

from .device import Array
from .settings import folder_of, read_json, require

# These only steer training, or show in the tensors' names and shapes. Any other must be off.
KNOWN = """auto_mapping base_model_name_or_path bias eva_config exclude_modules inference_mode
init_lora_weights layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
peft_type peft_version qalora_group_size r rank_pattern revision target_modules task_type
use_rslora""".split()  # noqa: SIM905


def load_adapter(name: str, device: str) -> dict[str, Array]:
    """Its tensors, by their names in the model. Each `lora_B` includes its layer's scale."""
    folder = folder_of(name, "adapter_model.safetensors")
    config = read_json(folder / "adapter_config.json")
    leaves_the_weights = [True, False, "gaussian", "eva", "orthogonal"]  # unlike PiSSA and LoftQ
    require(config, peft_type=["LORA"], bias=["none"], init_lora_weights=leaves_the_weights)
    require(config, **{key: [] for key, value in config.items() if value and key not in KNOWN})

    stored = cukern.load_checkpoint(folder / "adapter_model.safetensors", device=device)
    tensors: dict[str, Array] = {
        key.removeprefix("base_model.model."): stored[key] for key in stored
    }
    for key, b in tensors.items():
        if key.endswith("lora_B.weight"):
            rank = b.shape[1]
            scale = config["lora_alpha"] / (rank**0.5 if config.get("use_rslora") else rank)
            tensors[key] = b.astype(np.float32) * scale
    return tensors
