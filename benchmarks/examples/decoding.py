"""One step of a language model, by the example and by transformers."""

from typing import Any

import cupy
import torch
import transformers
from models.decoder import Decoder
from models.generator import Generator

from benchmarks.examples.shared import random_model, time_after_pause
from benchmarks.measure import Call
from benchmarks.read import time_read

SLOTS, PROMPT = 512, 448
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500_000.0},
}


def their_model(settings: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**settings, dtype="bfloat16")
    return random_model(lambda: transformers.AutoModelForCausalLM.from_config(config))


def random_ids(theirs: Any, batch: int, tokens: int) -> Any:
    return torch.randint(theirs.config.vocab_size, (batch, tokens), device="cuda")


def their_step(model: Any, ids: Any, slots: int = SLOTS) -> tuple[Any, Call]:
    """The logits of the last PROMPT tokens, and the step from one token to the next."""
    cache, token = transformers.StaticCache(model.config, max_cache_len=slots), ids[:, -1:].clone()
    logits = model(ids, past_key_values=cache, logits_to_keep=PROMPT).logits
    return logits, lambda: token.copy_(model(token, past_key_values=cache).logits.argmax(-1))


def after_prompt(decoder: Decoder, ids: Any, slots: int = SLOTS) -> tuple[Any, Generator]:
    """The same logits by the example."""
    generator = Generator(decoder, len(ids), slots)
    return decoder.logits(generator.read(ids.tolist())[:, -PROMPT:]), generator


def step_time(generator: Generator) -> float:
    tokens = cupy.asarray([ids[-1:] for ids in generator.cached])
    slots = cupy.asarray([[len(ids)] for ids in generator.cached])
    return time_after_pause(generator.stepper(tokens, slots))


def read_time(tensors: dict[str, Any], more_bytes: int = 0) -> float:
    """Of the weights. The embedding table counts only if it is the head too."""
    unread = "model.embed_tokens.weight" if "lm_head.weight" in tensors else None
    return time_read(
        more_bytes + sum(each.nbytes for name, each in tensors.items() if name != unread)
    )
