"""Small random models from transformers, for the examples in notebooks/ to be compared with."""

import subprocess
import sys

import numpy as np
import pytest

import cukern
from tests.support import ROOT, get, with_the_checkout

SMALL = {
    "model_type": "llama",
    "vocab_size": 300,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
}


def config_of(settings):
    return pytest.importorskip("transformers").AutoConfig.for_model(**settings)


def randomized(model):
    """No weight keeps a default such as 0 or 1, which could hide its use. All fit bfloat16."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for name, each in model.eval().requires_grad_(False).named_parameters():
        if each.ndim > 1:
            each.normal_(0, max(each.shape[1:].numel() if each.ndim > 3 else 0, 256) ** -0.5)
        else:
            each.normal_("bias" not in name, 0.3)
        each.copy_(each.bfloat16())
    return model


def round_to_nf4(weight):
    """In place, to the values that the tensor would have in NF4."""
    weight.numpy()[...] = cukern.dequantize(cukern.quantize(weight.contiguous().numpy()))


def with_adapter(model, folder, targets=("q_proj", "v_proj", "o_proj", "up_proj"), **options):
    import peft

    config = peft.LoraConfig(r=8, lora_alpha=3, target_modules=list(targets), **options)
    adapted = peft.get_peft_model(model, config).requires_grad_(False)
    for name, each in adapted.named_parameters():
        if "lora_B" in name:
            each.normal_(0, 0.3)
    adapted.save_pretrained(folder)
    return adapted


def distances(actual, expected):
    """Of each row, relative to its norm."""
    actual, expected = get(actual).astype(float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def save_tokenizer(folder):
    """One of the numbers below 300, which remembers that it once cut and padded its input."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"<{n}>" if 290 <= n < 295 else str(n): n for n in range(300)}
    tokenizer = Tokenizer(models.WordLevel(words, "0"))
    tokenizer.add_special_tokens([word for word in words if "<" in word])
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.enable_truncation(16)
    tokenizer.enable_padding(length=16)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')


def command(script, *arguments):
    """Runs a script of notebooks/ where PyTorch cannot be imported."""
    start = (
        "import runpy, sys; sys.modules['torch'] = None; del sys.argv[0]; "
        f"sys.path[0] = {str(ROOT / 'notebooks')!r}; runpy.run_path(sys.argv[0], None, '__main__')"
    )
    call = [sys.executable, "-c", start, ROOT / "notebooks" / script, *arguments]
    return subprocess.run(call, capture_output=True, text=True, env=with_the_checkout())
