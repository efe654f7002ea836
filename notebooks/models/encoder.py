"""A BERT sentence encoder, such as all-MiniLM-L6-v2. Batches are packed, so nothing is padded."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cukern

from .device import DEVICE, Array, progress
from .layers import Weight
from .settings import ACTIVATIONS, Config, folder_of, read_config, read_json, require
from .weights import Weights


def _add_and_norm(config: Config, weights: Weights, name: str) -> Callable[[Array, Array], Array]:
    """BERT normalises after each residual connection, so it needs neither operand further.

    It overwrites both, which halves the memory that passes through L2.
    """
    weight, bias = (weights.take(f"{name}.LayerNorm.{each}") for each in ("weight", "bias"))
    norm = functools.partial(cukern.add_layer_norm, eps=config["layer_norm_eps"])
    return lambda x, residual: norm(x, residual, weight, bias, out=residual, residual_out=x)[0]


class Block:
    def __init__(self, config: Config, weights: Weights, name: str) -> None:
        self.xp, self.heads = weights.xp, config["num_attention_heads"]
        self.qkv = weights.linear(
            *(f"{name}.attention.self.{n}" for n in ("query", "key", "value"))
        )
        self.output = weights.linear(f"{name}.attention.output.dense")
        activation = ACTIVATIONS[config["hidden_act"]]
        self.up = weights.linear(f"{name}.intermediate.dense", activation=activation)
        self.down = weights.linear(f"{name}.output.dense")
        self.norms = [
            _add_and_norm(config, weights, f"{name}.{n}") for n in ("attention.output", "output")
        ]

    def __call__(self, x: Array, starts: Array) -> Array:
        q, k, v = self.xp.split(self.qkv(x).reshape(1, len(x), 3 * self.heads, -1), 3, axis=2)
        attended = cukern.attention(q, k, v, causal=False, starts=starts)
        x = self.norms[0](self.output(attended.reshape(x.shape)), x)
        return self.norms[1](self.down(self.up(x)), x)


class Encoder:
    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, Weight],
        device: str = DEVICE,
        to: str | None = None,
        dtype: Any = "float16",
    ) -> None:
        require(config, model_type=["bert"], hidden_act=[*ACTIVATIONS], is_decoder=[False])
        require(config, position_embedding_type=["absolute"])
        weights = Weights(tensors, dtype, device, to)
        weights.skip("pooler.")
        self.xp = weights.xp
        self.words, places, types = (
            weights.take(f"embeddings.{each}_embeddings.weight")
            for each in ("word", "position", "token_type")
        )
        self.places = places + types[0]  # a sentence's tokens all have the first type
        self.first_norm = _add_and_norm(config, weights, "embeddings")
        names = (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"]))
        self.blocks = [Block(config, weights, name) for name in names]
        weights.require_all_used()

    def pack(self, sentences: Sequence[Sequence[int]]) -> list[Array]:
        """The arguments of a call, on the device: the ids, their positions, and the starts."""
        positions = np.concatenate([np.arange(len(each)) for each in sentences])
        starts = np.cumsum([0, *map(len, sentences)])
        return [self.xp.asarray(each) for each in (np.concatenate(sentences), positions, starts)]

    def __call__(self, ids: Array, positions: Array, starts: Array) -> Array:
        """The mean of each sentence's last hidden states, in float32."""
        x = self.first_norm(
            cukern.embedding(self.words, ids), cukern.embedding(self.places, positions)
        )
        for block in progress(self.blocks, "encoding", self.xp is np):
            x = block(x, starts)
        return cukern.segment_mean(x, starts, dtype=np.float32)


class SentenceEncoder:
    """A sentence-transformers model from the Hub or a folder. `options` are for the Encoder."""

    def __init__(self, name: str, device: str = DEVICE, **options: Any) -> None:
        from transformers import AutoTokenizer

        folder = folder_of(name)
        self.normalizes = "Normalize" in _read_modules(folder)
        tensors = cukern.load_checkpoint(folder, device=device)
        self.encoder = Encoder(read_config(folder), tensors, device, **options)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        settings = read_json(folder / "sentence_bert_config.json")
        require(settings, do_lower_case=[False])
        longest = settings.get("max_seq_length") or self.tokenizer.model_max_length
        self.longest = min(longest, len(self.encoder.places))

    def __call__(self, sentences: Sequence[str], batch: int = 1024) -> Array:
        """A vector for each sentence, which is cut to the model's longest."""
        ids = self.tokenizer(list(sentences), truncation=True, max_length=self.longest)["input_ids"]
        encoder, xp = self.encoder, self.encoder.xp
        batches = (encoder.pack(ids[at : at + batch]) for at in range(0, len(ids), batch))
        means = xp.concatenate([encoder(*each) for each in batches])
        return means / xp.linalg.norm(means, axis=1, keepdims=True) if self.normalizes else means


def _read_modules(folder: Path) -> dict[str, Path]:
    """The steps of a sentence-transformers model, if they are the ones implemented here."""
    modules = {
        each["type"].rpartition(".")[2]: folder / each["path"]
        for each in read_json(folder / "modules.json")
    }
    for kind in modules:
        require({"module": kind}, module=["Transformer", "Pooling", "Normalize"])
    pooling = read_json(modules["Pooling"] / "config.json")
    flags = {key: [key.endswith("_mean_tokens")] for key in pooling if "pooling_mode_" in key}
    require(pooling, pooling_mode=["mean"], **flags)
    if (path := folder / "config_sentence_transformers.json").exists():
        require(read_json(path), default_prompt_name=[None])
    return modules
