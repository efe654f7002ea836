"""Warnings for a conversion that succeeds, but may not be what its user expects."""

import math
import re
from collections.abc import Collection

from cukern.checkpoint.families import Family
from cukern.checkpoint.layers import Choice, Outlines, for_any_block, layer_of, looks_linear

_NOTABLE_SHARE = 0.25
_EXPERT = re.compile(r"\.experts\.\d+\.")


def of_what_stays(outlines: Outlines, choice: Choice, cast: bool) -> list[str]:
    """Warns if stacked experts, or a large share of all the layers' weights, are not converted."""
    chosen, _, passed_over = choice
    sizes = {name: math.prod(outlines[name].shape) for name in sorted({*chosen, *passed_over})}
    share = sum(sizes[name] for name in passed_over) / sum(sizes.values())
    experts = [name for name in passed_over if "experts." in name and len(outlines[name].shape) > 2]
    if share < _NOTABLE_SHARE and not experts:
        return []
    largest = max(sorted(experts or passed_over), key=sizes.__getitem__)
    purpose = "To convert them" if cast else "Only cukern can load them quantized. For that"
    cure = f"{purpose}, add --include '{for_any_block(largest)}' and the like"
    return [f"{share:.0%} of the layers' weights stay as they are, such as {largest}. {cure}"]


def of_the_source(is_gguf: bool, dropped: Collection[str]) -> list[str]:
    """`dropped` are the tensors that quantize activations."""
    found = []
    if is_gguf:
        kept = "the tensors keep GGUF's names and order of rows, and get no config or tokenizer"
        found.append(f"{kept}. transformers cannot load the result")
    if dropped:
        found.append(f"the scales of activations are left out, such as {min(dropped)}")
    return found


def of_loading(
    outlines: Outlines, choice: Choice, family: Family, modules_to_skip: list[str]
) -> list[str]:
    """Why the model's own library may refuse the quantized result."""
    library, chosen, found = family.library or "transformers", choice.chosen, []
    keeps_some = not all(".experts." in name for name in choice.kept)
    if obstacle := family.obstacle(keeps_some):
        cure = f"For {library}, pass a BitsAndBytesConfig as it loads the source"
        found.append(f"{library} may not load this family quantized: {obstacle}. {cure}")
    if library == "transformers" and any(map(_EXPERT.search, chosen)):
        cure = "For it, add --keep '*.experts.*'; cukern loads them either way"
        found.append(f"transformers 5 cannot load quantized experts. {cure}")
    if odd := [name for name in chosen if not looks_linear(name, outlines[name].shape)]:
        found.append(f"{library} cannot load {min(odd)} if it is not linear")
    entries = [*modules_to_skip, *family.never_quantized]
    if skipped := family.skipped(map(layer_of, chosen), entries):
        cure = "Leave it out of --include, or convert a source that has it in floats"
        found.append(f"{library} cannot load {min(skipped)} quantized. {cure}")
    return found
