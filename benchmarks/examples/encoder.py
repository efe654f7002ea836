"""all-MiniLM-L6-v2's shape in float16, from ids to each sentence's mean."""

import functools
import sys
from typing import Any

import torch
import transformers
from models.encoder import Encoder
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks.examples import shared
from benchmarks.measure import near

SENTENCES, TOKENS = 256, 128
MINILM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}


def rows() -> list[list[str]]:
    print("measuring MiniLM", file=sys.stderr)
    config = transformers.BertConfig(**MINILM)
    theirs = shared.random_model(lambda: transformers.BertModel(config, False), torch.float16)
    # With no padding it needs no mask, but in a graph it would make one for an attention it knows.
    transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)
    theirs.config._attn_implementation = "unmasked"
    ours = Encoder(config.to_dict(), shared.tensors_of(theirs))
    ids = torch.randint(config.vocab_size, (SENTENCES, TOKENS), device="cuda")
    call = functools.partial(ours, *ours.pack(ids.tolist()))

    def step() -> Any:
        return theirs(ids).last_hidden_state.mean(1)

    near(0.005)(step(), call())
    return shared.compared(call, shared.peer_times("transformers", step))
