"""A checkpoint in another format, one tensor at a time."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cukern.checkpoint import caveats, companions, folder, layers, save
from cukern.checkpoint.destination import Destination
from cukern.checkpoint.families import Family
from cukern.checkpoint.folder import ADAPTER, Contents
from cukern.checkpoint.load import Checkpoint
from cukern.checkpoint.schemes import FOR_ACTIVATIONS, bitsandbytes, obstacle
from cukern.checkpoint.settings import read_settings, without_settings
from cukern.devices import count_gpus, download, gpu_number, upload
from cukern.errors import CheckpointError, CukernError, wrong_value
from cukern.ops.dequantize import dequantize
from cukern.ops.quantize import quantize
from cukern.quantized import QuantizedArray, known_block_size
from cukern.quantized.formats import FORMATS
from cukern.values import BFLOAT16, FLOAT8S, FLOAT16, FLOAT32, Array, DType, as_path

CASTS = {"bfloat16": BFLOAT16, "float16": FLOAT16}
TARGETS = ("nf4", "fp4", "int8", *CASTS)


class Conversion:
    """All is checked when this is made. Nothing is written before `run`."""

    def __init__(
        self,
        source: str,
        destination: str,
        to: str,
        *,
        block_size: int | None = None,
        nested: bool = False,
        include: Sequence[str] = (),
        keep: Sequence[str] = (),
        overwrite: bool = False,
        device: str | None = None,
    ) -> None:
        for option, given in {"--nested": nested, "--block-size": block_size is not None}.items():
            if given and (to in CASTS or FORMATS[to].per_row):
                raise wrong_value(option, "--to nf4 or fp4 with it", f"--to {to}")
        self._to, self._nested = to, nested
        self._block_size = known_block_size("block_size", 64 if block_size is None else block_size)
        self.device = device or _best_device()
        self.source = Checkpoint(source, self.device)
        self._contents = _with_its_folder(self.source.contents)
        self._refuse_the_undecodable()
        dropped = self._for_activations()
        self.outlines = {n: each for n, each in self.source.outlines.items() if n not in dropped}
        self._config = self._contents.config or {}
        self._family = Family(self._config)
        choice = layers.choose(self.outlines, self._family, to, include, keep)
        self.chosen = choice.chosen
        self._refuse_the_unfit(bool(include))

        path = as_path("destination", destination)
        self.destination = Destination(path, self._contents, overwrite)
        self.warnings = caveats.of_the_source(self._contents.is_gguf, dropped)
        self.warnings += caveats.of_what_stays(self.outlines, choice, to in CASTS)
        self.companions = self._companions(choice) if self.destination.is_folder else {}

    def run(self, max_shard_size: int, progress: bool) -> None:
        from tqdm import tqdm

        def values(bar: Any) -> Iterator[tuple[str, Array | QuantizedArray]]:
            for name, outline in self.outlines.items():
                if self._to in CASTS and (stacked := self._family.stacked_name(name)):
                    yield stacked, np.swapaxes(self._converted(name), -1, -2)
                else:
                    yield name, self._converted(name)
                bar.update(outline.nbytes)
            self.destination.require_free()  # again, since that may have taken a while

        total = sum(each.nbytes for each in self.outlines.values())
        with tqdm(total=total, unit="B", unit_scale=True, disable=not progress) as bar:
            file, metadata = self.destination.file, self._contents.metadata_to_save
            save.write(file, values(bar), max_shard_size, metadata, self.companions)

    def _refuse_the_undecodable(self) -> None:
        for name in self.source:
            self.source.decodable(name)
        if cause := obstacle(self._contents.settings):
            raise CheckpointError(f"{self.source.path}: {cause}")

    def _for_activations(self) -> set[str]:
        """The tensors that mean nothing without the source's settings, which the result lacks."""
        if self._contents.settings.is_bitsandbytes_or_none:
            return set()
        return {name for name in self.source if FOR_ACTIVATIONS.fullmatch(name.rpartition(".")[2])}

    def _refuse_the_unfit(self, includes: bool) -> None:
        path = self.source.path
        for name in bitsandbytes.bare_codes(self._config, self.outlines):
            cause = "these are 4-bit codes whose scales and quant_state are missing"
            raise CheckpointError(f"{path}: {name}: {cause}. Save or download the model again")
        if self._to in FORMATS and not includes and folder.stem_of(self._contents.entry) == ADAPTER:
            cure = "Convert its base model, and load the adapter on that"
            raise CheckpointError(f"{path}: an adapter's own weights must stay floats. {cure}")
        if not self.chosen:
            cure = "Name the tensors to convert with --include PATTERN"
            raise CheckpointError(f"{path}: found no linear layer's weight. {cure}")

    def _companions(self, choice: layers.Choice) -> dict[str, bytes | None]:
        found, warnings = companions.read_companions(self._contents)
        self.warnings += warnings
        if self._contents.config is None or folder.CONFIG not in found:
            return found
        # That key names the source's file of weights, and the result's has another name.
        config = without_settings(self._config)
        config.pop("transformers_weights", None)
        if self._to in CASTS:
            config = companions.config_for_floats(config, self._to)
        else:
            skipped = layers.modules_to_skip(self.outlines, self.chosen, self._family)
            self.warnings += caveats.of_loading(self.outlines, choice, self._family, skipped)
            dtypes = [self._dtype_of(self.outlines[name]) for name in self.chosen]
            config = bitsandbytes.configure(
                config, dtypes, skipped, FORMATS[self._to], self._nested
            )
        return found | {folder.CONFIG: json.dumps(config, indent=2).encode() + b"\n"}

    def _dtype_of(self, value: Array | QuantizedArray) -> DType:
        """What the layer computes in. Where its file does not say, the model's config may."""
        named = str(self._config.get("dtype") or self._config.get("torch_dtype"))
        if isinstance(value, QuantizedArray) and not bitsandbytes.stores_dtype(value):
            return CASTS.get(named, value.dtype)
        return CASTS.get(named, BFLOAT16) if value.dtype in FLOAT8S.values() else value.dtype

    def _converted(self, name: str) -> Array | QuantizedArray:
        if name not in self.chosen:
            return self.source.read_to_host(name)
        try:
            result = self._quantized(name) if self._to in FORMATS else self._cast(name)
        except MemoryError as error:
            cure = "" if self.device == "cpu" else ". Try --device cpu"
            raise CheckpointError(f"{self.source.path}: {name}: {error}{cure}") from error
        if isinstance(result, QuantizedArray):
            telling = result.nested_scales if result.nested else result.scales
        else:
            telling = result
        if not np.isfinite(telling).all():
            cause = f"it has NaN, infinities or values too large for {self._to}"
            raise CheckpointError(f"{self.source.path}: {name}: {cause}. See --keep")
        return result

    def _quantized(self, name: str) -> QuantizedArray:
        outline, block_size, nested = self.outlines[name], self._block_size, self._nested
        wanted = FORMATS[self._to].spec(outline.shape, block_size, nested)
        if isinstance(outline, QuantizedArray) and outline.spec == wanted:  # again would add error
            return dataclasses.replace(self.source.read_to_host(name), _spelling=None)
        if isinstance(outline, QuantizedArray):
            x = dequantize(self.source[name], dtype=FLOAT32)
        else:
            x = self._floats(name).T if self._family.is_transposed(name) else self._floats(name)
        q = quantize(x, self._to, block_size=block_size, nested=nested).to_host()
        return dataclasses.replace(q, dtype=self._dtype_of(outline))

    def _floats(self, name: str) -> Array:
        """A plain tensor, in a dtype that `quantize` takes. bfloat16 holds any 8-bit float."""
        if self.outlines[name].dtype not in FLOAT8S.values():
            return self.source[name]
        wide = np.asarray(self.source.read_to_host(name), BFLOAT16)
        return wide if (gpu := gpu_number(self.device)) is None else upload(wide, gpu)

    def _cast(self, name: str) -> np.ndarray:
        if not isinstance(self.outlines[name], QuantizedArray):
            with np.errstate(all="ignore"):
                return np.asarray(self.source.read_to_host(name), CASTS[self._to])
        values = download(dequantize(self.source[name], dtype=CASTS[self._to]))
        return values.T if self._family.is_transposed(name) else values


def _with_its_folder(contents: Contents) -> Contents:
    """A variant such as model.fp16.safetensors, or an adapter, owns the files beside it too."""
    if contents.of_a_model or contents.is_gguf or not folder.stem_of(contents.entry):
        return contents
    config = folder.read_config(contents.entry.parent)
    settings = contents.settings if contents.settings.method else read_settings(config)
    return contents._replace(of_a_model=True, config=config, settings=settings)


def _best_device() -> str:
    try:
        return "cuda" if count_gpus() else "cpu"
    except CukernError:
        return "cpu"
