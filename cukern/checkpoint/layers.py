"""Which of a model's tensors to convert. A checkpoint does not say what is a linear layer, so this
goes by the names that transformers and diffusers use.
"""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import numpy as np

from cukern.errors import wrong_value
from cukern.geometry import MAX_AXES
from cukern.quantized import QuantizedArray
from cukern.quantized.formats import FORMATS
from cukern.values import FLOATS, Shape

Outlines = Mapping[str, np.ndarray | QuantizedArray]

_EMBEDDING = (
    r"embed|(^|[._])emb|(^|\.)(wte|wpe|shared|relative_attention_bias)$|_tokens?$|codebook[^.]*$"
)
_NORM = r"norm[^.]*$"
_HEAD = (
    r"(^|[._])heads?(\.|$)|(^|\.)(classifier|score|qa_outputs|vocab_projector|output_layer)(\.|$)"
    r"|^(output|proj_out)$|^cls\."
)
_ROUTER = r"router|(^|\.|expert_)gate$"
_ALWAYS_FLOAT32 = r"DenseReluDense\.wo$"  # transformers never loads this layer of T5 quantized
_KEPT = re.compile("|".join((_EMBEDDING, _NORM, _HEAD, _ROUTER, _ALWAYS_FLOAT32)), re.IGNORECASE)
_GPT2_FAMILY = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def looks_linear(name: str, shape: Shape) -> bool:
    return len(shape) == 2 and not re.search(_EMBEDDING, layer_of(name), re.IGNORECASE)


def is_transposed(name: str, model_type: object) -> bool:
    """GPT-2's layers hold (inputs, outputs) as floats, but (outputs, inputs) when quantized."""
    return model_type in _GPT2_FAMILY and bool(re.search(r"\.(c_\w+|q_attn)\.weight$", name))


def choose(outlines: Outlines, to: str, include: Sequence[str], keep: Sequence[str]) -> set[str]:
    """The tensors to convert: the linear layers, what is quantized now, and `include`; less `keep`.

    A cast also takes other weights of two axes or more, and the biases of what it takes.
    """
    # An empty tensor stays: its shape could ask for any number of scales, at no cost to its file.
    floats = {n: each for n, each in outlines.items() if each.dtype in FLOATS and all(each.shape)}
    quantized = {name for name, each in floats.items() if isinstance(each, QuantizedArray)}
    axes = range(2, 3 if to in FORMATS else MAX_AXES + 1)
    chosen = quantized | {
        name
        for name, each in floats.items()
        if is_weight(name) and len(each.shape) in axes and not _KEPT.search(layer_of(name))
    }
    kept = _matching("--keep", keep, outlines)
    for name in sorted(kept & quantized):
        raise wrong_value("--keep", "layers that are not quantized (a model has one format)", name)
    chosen = (chosen | _matching("--include", include, floats)) - kept
    if to not in FORMATS:
        chosen |= {f"{layer_of(name)}.bias" for name in chosen} & floats.keys() - kept
    return chosen


def _matching(option: str, patterns: Sequence[str], outlines: Outlines) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        matches = {
            n for n in outlines if fnmatchcase(n, pattern) or fnmatchcase(layer_of(n), pattern)
        }
        if not matches:
            expected = "a pattern that matches a tensor, such as '*.down_proj' (see cukern inspect)"
            raise wrong_value(option, expected, repr(pattern))
        found |= matches
    return found
