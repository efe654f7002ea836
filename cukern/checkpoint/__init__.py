"""safetensors files to arrays."""

from cukern.checkpoint.load import load_checkpoint

__all__ = ["load_checkpoint"]
