"""safetensors and GGUF files to arrays, and arrays to safetensors files."""

from cukern.checkpoint.load import load_checkpoint
from cukern.checkpoint.save import save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
