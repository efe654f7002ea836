"""The formats that cukern reads but does not make. Their codes are random, and no peer is timed."""

import functools
import json
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np

import cukern
from benchmarks.loading import seconds
from benchmarks.report import show
from benchmarks.weights import GROUP_SIZE, usual_weight
from cukern import QuantizedArray
from cukern.display import bits_text
from cukern.quantized.formats import ABSMAX, OWN
from cukern.testing import assert_close, timer
from cukern.testing.data import random_bits, random_floats, random_quantized
from cukern.values import FLOAT16, INT32, Shape

_SHAPE, _RUNS = (14336, 4096), 7
_LAYERS = {  # 18 blocks of Llama-3-8B
    f"{block}.{number}": shape
    for block in range(18)
    for number, shape in enumerate([(4096, 4096), (1024, 4096)] * 2 + [(14336, 4096)] * 3)
}


def rows() -> list[list[str]]:
    table = [["14336 × 4096", "Bits a weight", "copy", "cukern", "Of copy speed"]]
    for title, q in weights():
        nbytes = q.nbytes + 2 * math.prod(q.shape)
        arrays = [q.to_device() for _ in range(timer.buffer_sets(nbytes))]
        assert_close(cukern.dequantize(arrays[0])[-64:], cukern.dequantize(q[-64:]))
        ours = timer.time_calls([functools.partial(cukern.dequantize, each) for each in arrays])
        copy, bits = timer.time_copy(nbytes), bits_text(q.nbytes, math.prod(q.shape))
        table.append([title, bits, show(copy), show(ours), f"{copy / ours:.1%}"])
    return table


def weights() -> Iterator[tuple[str, QuantizedArray]]:
    for format in (each for each in OWN if each not in ABSMAX):
        yield format.name, usual_weight(format.name, _SHAPE)
        if "groups" in format.part_names:
            yield f"{format.name}, shuffled", usual_weight(format.name, _SHAPE, shuffled=True)


def loading_rows() -> list[list[str]]:
    """The same 126 layers in each file, loaded in turn."""
    writers: dict[str, Callable[[Path], None]] = {
        "nested nf4": _write_nf4,
        "AWQ": functools.partial(_write_integers, "awq"),
        "GPTQ": functools.partial(_write_integers, "gptq"),
        "GGUF, Q4_K": _write_gguf,
    }
    with tempfile.TemporaryDirectory() as top:
        folders = [Path(top, str(number)) for number in range(len(writers))]
        for folder, write in zip(folders, writers.values(), strict=True):
            folder.mkdir()
            write(folder)
        sizes = [sum(file.stat().st_size for file in folder.iterdir()) for folder in folders]
        runs = [[seconds(functools.partial(_load, f)) for f in folders] for _ in range(_RUNS)]
    times = [*map(statistics.median, zip(*runs, strict=True))]
    return [["126 weights in", "File", "cukern", "Of nf4's time"]] + [
        [title, f"{size / 1e9:.1f} GB", f"{1000 * time:.0f} ms", f"{time / times[0]:.2f}×"]
        for title, size, time in zip(writers, sizes, times, strict=True)
    ]


def _load(folder: Path) -> object:
    return dict(cukern.load_checkpoint(folder, device="cuda"))


def _write_nf4(folder: Path) -> None:
    weight = functools.cache(lambda shape: random_quantized(shape, "nf4", nested=True))
    cukern.save_checkpoint(folder, {f"{name}.weight": weight(s) for name, s in _LAYERS.items()})


def _write_integers(method: str, folder: Path) -> None:
    @functools.cache
    def layer(shape: Shape) -> dict[str, np.ndarray]:
        rows, columns = shape
        groups = columns // GROUP_SIZE
        tensors = {
            "qzeros": random_bits((groups, rows // 8), INT32),
            "scales": random_floats((groups, rows), FLOAT16),
        }
        if method == "awq":
            return tensors | {"qweight": random_bits((columns, rows // 8), INT32)}
        g_idx = np.arange(columns, dtype=INT32) // GROUP_SIZE
        return tensors | {"qweight": random_bits((columns // 8, rows), INT32), "g_idx": g_idx}

    config = {"quantization_config": {"quant_method": method, "group_size": GROUP_SIZE}}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{name}.{n}": each for name, s in _LAYERS.items() for n, each in layer(s).items()}
    cukern.save_checkpoint(folder, tensors)


def _write_gguf(folder: Path) -> None:
    weight = functools.cache(lambda shape: random_quantized(shape, "q4_k"))
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    for name, shape in _LAYERS.items():
        codes = weight(shape).codes.reshape(shape[0], -1)
        writer.add_tensor(f"{name}.weight", codes, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
