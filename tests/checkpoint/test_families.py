"""`convert`'s choice of layers, on every architecture of transformers and diffusers.

The models are on PyTorch's meta device: this compares names and classes, and computes nothing.
"""

import json
import re

import numpy as np
import pytest

from cukern.checkpoint import caveats, layers
from cukern.checkpoint.families import Family

pytestmark = pytest.mark.interop

PARTS = 16
LATER_BLOCK = re.compile(r"\.([4-9]|\d\d+)\.")  # the first four have every kind of layer


def built(makers):
    """Some have no default config, or need another library."""
    import torch

    for make in makers:
        try:
            with torch.device("meta"):
                model = make()
        except Exception:
            continue
        yield model


def plan(tensors, config):
    """The layers to quantize and the modules to skip, or None if it refuses or warns."""
    outlines = {name: np.broadcast_to(np.float32(0), each.shape) for name, each in tensors.items()}
    outlines = {name: each for name, each in outlines.items() if not LATER_BLOCK.search(name)}
    family, experts = Family(config), any(re.search(r"\.experts\.\d", name) for name in outlines)
    choice = layers.choose(outlines, family, "nf4", (), ["*.experts.*"] * experts)
    skip = layers.modules_to_skip(outlines, choice.chosen, family)
    if not choice.chosen or caveats.of_loading(outlines, choice, family, skip):
        return None
    return choice.chosen, skip


def assert_same_layers(model, ours, theirs):
    ours, theirs = ({n for n in each if not LATER_BLOCK.search(f"{n}.")} for each in (ours, theirs))
    assert ours == theirs, type(model).__name__


def with_few_experts(config):
    for name, value in vars(config).items():
        if hasattr(value, "model_type"):
            with_few_experts(value)
        elif re.fullmatch(r"(n_routed|num|num_local|moe_num)_experts", name) and type(value) is int:
            setattr(config, name, min(value, 16))
    return config


@pytest.mark.parametrize("part", range(PARTS))
def test_transformers_quantizes_the_same_layers(part):
    import torch
    import transformers
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.models.auto import modeling_auto
    from transformers.quantizers.quantizers_utils import should_convert_module

    tables = (t for name, t in vars(modeling_auto).items() if re.match("MODEL.*_NAMES$", name))
    names = sorted({name for table in tables for name in table.values() if isinstance(name, str)})

    def maker(name):
        return lambda: (kind := getattr(transformers, name))(with_few_experts(kind.config_class()))

    checked = 0
    for model in built(map(maker, names[part::PARTS])):
        own = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
        saved = loading.revert_weight_conversion(model, own)
        saved = {name: each for name, each in saved.items() if each.is_floating_point()}
        if not (planned := plan(saved, json.loads(model.config.to_json_string(use_diff=False)))):
            continue
        rules = get_model_conversion_mapping(model)
        kinds = (loading.WeightRenaming, loading.WeightConverter)
        rules = [[rule for rule in rules if isinstance(rule, kind)] for kind in kinds]
        ours = set()
        for name in planned[0]:
            loaded, merged = loading.rename_source_key(name, *rules, model.base_model_prefix, own)
            assert not merged or loaded not in own, (type(model).__name__, name)
            ours.add(layers.layer_of(loaded if loaded in own else name))
        skip = [*planned[1], *model._keep_in_fp32_modules]
        linear = (torch.nn.Linear, transformers.Conv1D)
        theirs = (name for name, each in model.named_modules() if type(each) in linear)
        assert_same_layers(model, ours, (n for n in theirs if should_convert_module(n, skip)))
        checked += 1
    assert checked > 50


def test_diffusers_quantizes_the_same_layers():
    import bitsandbytes
    import diffusers
    from diffusers.quantizers.bitsandbytes.utils import replace_with_bnb_linear

    kinds = (getattr(diffusers.models, name) for name in dir(diffusers.models))
    kinds = (k for k in kinds if isinstance(k, type) and issubclass(k, diffusers.ConfigMixin))
    settings, checked = diffusers.BitsAndBytesConfig(load_in_4bit=True), 0
    for model in built(kinds):
        saved = {n: each for n, each in model.state_dict().items() if each.is_floating_point()}
        if planned := plan(saved, json.loads(model.to_json_string())):
            skip = [*planned[1], *(model._keep_in_fp32_modules or ())]
            replace_with_bnb_linear(model, skip, quantization_config=settings)
            modules = model.named_modules()
            theirs = (name for name, each in modules if type(each) is bitsandbytes.nn.Linear4bit)
            assert_same_layers(model, set(map(layers.layer_of, planned[0])), theirs)
            checked += 1
    assert checked > 80
