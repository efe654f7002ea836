"""transformers' own mixture-of-experts blocks, with small random weights."""

import numpy as np
import pytest

import cukern
from cukern.values import FLOAT16, FLOAT32
from tests.support import get, put
from tests.support.experts import MOST_ERROR, experts_in, relative_error

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

HIDDEN, EXPERTS, K = 128, 8, 3
SIZES = {
    "vocab_size": 8,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": K,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 64}
BLOCKS = {
    "qwen3_moe": ("qwen3_moe", QWEN | {"norm_topk_prob": True}),
    "qwen3_moe, not normalized": ("qwen3_moe", QWEN | {"norm_topk_prob": False}),
    "mixtral": ("mixtral", {"num_local_experts": EXPERTS}),
    "gpt_oss": ("gpt_oss", {"num_local_experts": EXPERTS}),
}


@pytest.mark.parametrize(("family", "settings"), BLOCKS.values(), ids=BLOCKS)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
@torch.no_grad()
def test_a_block_agrees(xp, family, settings, dtype):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
    block = transformers.AutoModel.from_config(config, dtype=torch.float32).layers[0].mlp.eval()
    for name, parameter in block.named_parameters():  # large enough for gpt-oss's clamps
        parameter.copy_((torch.randn_like(parameter) * (0.4 if "proj" in name else 0.1)).half())
    held = {name: each.numpy().astype(dtype) for name, each in block.state_dict().items()}
    router = block.router if family == "gpt_oss" else block.gate

    # Only tokens whose routing no rounding can change, so every one of them must agree.
    x = torch.randn(200, HIDDEN).half().float()
    logits = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None))
    is_clear = -logits.topk(K + 1).values.diff().amax(-1) > 0.01
    x, logits = x[is_clear], logits[is_clear].numpy()
    assert len(x) > 150
    expected = block(x[None])
    expected = (expected[0] if family == "gpt_oss" else expected)[0].numpy()

    weights, options = [held["experts.gate_up_proj"], held["experts.down_proj"]], {}
    if family == "gpt_oss":
        weights = [each.transpose(0, 2, 1) for each in weights]
        options = {f"{n}_bias": held[f"experts.{n}_proj_bias"] for n in ("gate_up", "down")}
        options["activation"] = "clamped_swiglu"
    routing = cukern.route(put(xp, logits), K, normalize=settings.get("norm_topk_prob", True))
    actual = experts_in(xp, *weights, **options)(put(xp, x.numpy().astype(dtype)), *routing)
    assert relative_error(get(actual), np.asarray(expected)) < MOST_ERROR[dtype]
