"""What the notebooks share: the array module, a guard for cells that need a GPU, a plot style."""

import warnings
from typing import Any

import matplotlib
import numpy as np
from models.device import DEVICE, array_module

xp, device, machine = array_module(DEVICE), DEVICE, "no GPU: the ops run their NumPy references"
if device == "cuda":
    machine = xp.cuda.runtime.getDeviceProperties(0)["name"].decode()


def address(array: Any) -> int:
    return int(array.ctypes.data if xp is np else array.data.ptr)


def needs_gpu(what: str) -> bool:
    """Whether there is a GPU. If not, the cell says what it leaves out."""
    if device == "cpu":
        print(f"{what} needs a GPU, and there is none.")
    return device != "cpu"


warnings.filterwarnings("ignore", "IProgress not found")  # plain progress bars will do
matplotlib.rcParams.update(
    {
        "axes.spines.right": False,
        "axes.spines.top": False,
        "figure.constrained_layout.use": True,
        "legend.frameon": False,
    }
)
