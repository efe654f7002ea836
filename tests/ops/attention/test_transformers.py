"""Small random models in transformers, with its own attention and with cukern's."""

import numpy as np
import pytest

from cukern.testing import assert_close
from tests.support.attention import run

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "sliding_window": 7,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}
MODELS = {  # each one's settings, and the arguments of attention that it needs
    "gemma2": ({"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}, "scale window softcap"),
    "gpt_oss": ({"num_local_experts": 2, "num_experts_per_tok": 2}, "window sinks"),
    "mistral": ({}, "window"),
}


def by_cukern(xp, left_out):
    def attend(module, q, k, v, mask, *, scaling, sliding_window, softcap=None, s_aux=None, **_):
        sinks = None if s_aux is None else s_aux.detach().numpy()
        options = {"scale": scaling, "window": sliding_window, "softcap": softcap, "sinks": sinks}
        arrays = (each.transpose(1, 2).numpy() for each in (q, k, v))
        return torch.from_numpy(run(xp, *arrays, **options | dict.fromkeys(left_out))), None

    transformers.AttentionInterface.register("cukern", attend)
    return "cukern"


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_the_logits_agree(anywhere, family):
    settings, needed = MODELS[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    ids = torch.randint(3, 50, (2, 40))

    def logits(implementation):
        model.set_attn_implementation(implementation)
        return model(ids, use_cache=False).logits.numpy()

    expected = logits("eager")
    assert_close(logits(by_cukern(anywhere, [])), expected, atol=2e-4)
    for name in needed.split():
        assert np.abs(logits(by_cukern(anywhere, [name])) - expected).max() > 0.02
