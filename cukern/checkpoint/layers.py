"""Which of a model's tensors to convert. A checkpoint does not say what is a linear layer, so this
goes by the names that transformers and diffusers use.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from cukern.checkpoint.families import Family
from cukern.errors import wrong_value
from cukern.quantized import QuantizedArray
from cukern.quantized.formats import FORMATS
from cukern.values import FLOAT8S, FLOATS, Shape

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
_LORA = r"(^|[._])lora[._](a|b|down|up)(\.|$)"
_LIKE_A_TENSOR = r"weight[^.]*$"  # transformers would miss such a layer's scales, or read its dtype
_NEVER_QUANTIZED = re.compile(f"{_LORA}|{_LIKE_A_TENSOR}", re.IGNORECASE)


def is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def layer_of(name: str) -> str:
    return name.removesuffix(".weight")


def for_any_block(name: str) -> str:
    """The pattern "layers.*.mlp.weight" for "layers.3.mlp.weight"."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", name)


def looks_linear(name: str, shape: Shape) -> bool:
    return len(shape) == 2 and not re.search(_EMBEDDING, layer_of(name), re.IGNORECASE)


class Choice(NamedTuple):
    chosen: set[str]
    """The tensors to convert."""
    kept: set[str]
    """Those that `keep` names."""
    passed_over: set[str]
    """The other weights that no option names, and that are not embeddings, heads or the like."""


def choose(
    outlines: Outlines, family: Family, to: str, include: Sequence[str], keep: Sequence[str]
) -> Choice:
    """The linear layers, what is quantized now, and `include`; less `keep`.

    A cast also takes other weights of two axes or more, and the biases of what it takes.
    """
    # An empty tensor stays: its shape could ask for any number of scales, at no cost to its file.
    dtypes = (*FLOATS, *FLOAT8S.values())
    floats = {n: each for n, each in outlines.items() if each.dtype in dtypes and all(each.shape)}
    quantized = {name for name, each in floats.items() if isinstance(each, QuantizedArray)}
    kept = _matching("--keep", keep, outlines)
    for name in sorted(kept & quantized):
        raise wrong_value("--keep", "layers that are not quantized (a model has one format)", name)
    asked = (quantized | _matching("--include", include, floats)) - kept
    weights = {n for n, each in floats.items() if len(each.shape) > 1 and n not in kept}
    weights -= {name for name in weights if _KEPT.search(layer_of(name))}
    if to in FORMATS:
        never = family.skipped(map(layer_of, weights), family.never_quantized)
        weights = {name for name in weights if layer_of(name) not in never}
        chosen = _loadable({n for n in weights if _is_linear(n, floats)}, asked, outlines, family)
    else:
        chosen = asked | set(filter(is_weight, weights))
        chosen |= {f"{layer_of(name)}.bias" for name in chosen} & floats.keys() - kept
    return Choice(chosen, kept, weights - chosen)


def modules_to_skip(outlines: Outlines, chosen: Collection[str], family: Family) -> list[str]:
    """What the config must list, so that the library takes no other layer for a quantized one."""
    matrices = {n for n, each in outlines.items() if n.endswith(".weight") and len(each.shape) == 2}
    kept = [layer_of(name) for name in matrices if name not in chosen]
    return family.modules_to_skip(kept, [*map(layer_of, chosen)])


def _is_linear(name: str, floats: Outlines) -> bool:
    # nn.MultiheadAttention reads the weight of its out_proj itself, as floats.
    attention = layer_of(name).removesuffix("out_proj")
    multihead = any(f"{attention}{each}_proj_weight" in floats for each in ("in", "q"))
    is_matrix = is_weight(name) and len(floats[name].shape) == 2
    return is_matrix and not multihead and not _NEVER_QUANTIZED.search(layer_of(name))


def _loadable(linear: set[str], asked: set[str], outlines: Outlines, family: Family) -> set[str]:
    """`asked`, and those of `linear` that the library will take for quantized ones."""
    while family.library:
        entries = modules_to_skip(outlines, linear | asked, family)
        if not (skipped := family.skipped(map(layer_of, linear), entries)):
            break
        linear = {name for name in linear if layer_of(name) not in skipped}
    return linear | asked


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
