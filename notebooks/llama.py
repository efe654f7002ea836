"""A Llama-family model on cukern and CuPy: an example, not API.

python notebooks/llama.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" --to nf4
python notebooks/llama.py smol.gguf "Why?" --original HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download

import cukern

try:
    import cupy

    DEVICE = "cuda" if cupy.cuda.runtime.getDeviceCount() else "cpu"
except (ImportError, RuntimeError):
    DEVICE = "cpu"  # the ops run their references

os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # it needs no PyTorch here

Array = Any
Config = Mapping[str, Any]
Layer = Callable[..., Array]

IMPLEMENTED: dict[str, list[Any]] = {  # the first of each is the default
    "model_type": [None, "llama", "mistral", "qwen2"],
    "hidden_act": ["silu"],
    "rope_type": ["default", "llama3"],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "sliding_window": [None],
}
GGUF_NAMES = {
    r"^blk\.": "model.layers.",
    "^token_embd": "model.embed_tokens",
    "^output_norm": "model.norm",
    r"^output\.": "lm_head.",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    r"attn_([qkv]|o)(utput)?\.": r"self_attn.\1_proj.",
    r"ffn_(gate|up|down)\.": r"mlp.\1_proj.",
}
# The config has the rotary frequencies, and cukern does not quantize activations.
IGNORED = re.compile(r"(inv_freq|rope_freqs\.weight|\.(input|input_global|[kv])_scale)$")


def usual_name(name: str) -> str:
    """As transformers has it. A bare LlamaModel saves its tensors with no prefix."""
    for pattern, replacement in GGUF_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name if name.startswith(("model.", "lm_head.")) else f"model.{name}"


def kind_of(weight: Any) -> object:
    """Weights of one kind can be joined."""
    if not isinstance(weight, cukern.QuantizedArray):
        return weight.dtype
    groups = weight.parts.get("groups")  # shuffled, as by GPTQ's act-order
    return weight.format, weight.dtype, weight.block_size, groups is None or groups.tobytes()


def settled(config: Config) -> Config:
    """The config with its rope settings at the top, if it asks for nothing that is missing here."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config = {"rope_theta": 10_000, "rope_type": rope.get("type", "default"), **config, **rope}
    if config.get("use_sliding_window") is False:
        config["sliding_window"] = None
    for name, known in IMPLEMENTED.items():
        if config.get(name, known[0]) not in known:
            raise NotImplementedError(f"{name} = {config[name]!r} is not implemented")
    return config


def rotary_tables(config: Config, width: int, slots: int) -> list[Array]:
    speeds = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    if config["rope_type"] == "llama3":  # pairs that turn seldom in the trained context slow down
        turns = speeds * config["original_max_position_embeddings"] / (2 * np.pi)
        bounds = config["low_freq_factor"], config["high_freq_factor"]
        speeds *= np.interp(turns, bounds, (1 / config["factor"], 1))
    angles = np.outer(np.arange(slots), speeds)
    return [wave(angles).astype(np.float32) for wave in (np.cos, np.sin)]


class Llama:
    """One sequence, in a cache of `slots` tokens. `to` quantizes the layers that are not yet."""

    def __init__(
        self, config: Config, tensors: Mapping[str, Any], slots: int = 2048, to: str | None = None
    ) -> None:
        config = settled(config)
        # GGUF orders the rows of q and k so that pairs that rotate are neighbours, but not Qwen's.
        interleaved = "token_embd.weight" in tensors and config.get("model_type") != "qwen2"
        self.rotate = functools.partial(cukern.rotary_append, interleaved=interleaved)
        unused = {usual_name(name): name for name in tensors if not IGNORED.search(name)}
        if config.get("tie_word_embeddings") and "model.embed_tokens.weight" not in unused:
            unused["model.embed_tokens.weight"] = unused.pop("lm_head.weight")  # either name
        table = tensors[unused.pop("model.embed_tokens.weight")]
        dtype = config.get("dtype") or table.dtype
        self.head: Layer
        if isinstance(table, cukern.QuantizedArray):
            self.head, stored = cukern.QuantizedLinear(table), table.codes
        else:
            table = stored = table.astype(dtype, copy=False)
            self.head = functools.partial(cukern.linear, weight=table)
        self.embed = functools.partial(cukern.embedding, table, dtype=dtype)
        self.vocabulary = table.shape[0]
        xp = self.xp = np if isinstance(stored, np.ndarray) else cupy

        def take(name: str) -> Any:
            value = tensors[unused.pop(name)]
            return value.astype(dtype, copy=False) if isinstance(value, xp.ndarray) else value

        def layer(weights: list[Any], biases: list[Array], to: str | None, **fused: Any) -> Layer:
            bias = xp.concatenate(biases) if biases[0] is not None else None
            if isinstance(weights[0], cukern.QuantizedArray):
                return cukern.QuantizedLinear(cukern.join_rows(weights), bias, **fused)
            weight = xp.concatenate(weights)
            if to:
                return cukern.QuantizedLinear(cukern.quantize(weight, to), bias, **fused)
            return functools.partial(cukern.linear, weight=weight, bias=bias, **fused)

        def projection(*names: str, to: str | None = to, gated: bool = False) -> Layer:
            """Layers that read the same input become one, where neighbours are of one kind."""
            weights = [take(f"{name}.weight") for name in names]
            biases = [take(f"{n}.bias") if f"{n}.bias" in unused else None for n in names]
            kinds = [(kind_of(w), b is None) for w, b in zip(weights, biases, strict=True)]
            if not (cuts := [i for i in range(1, len(names)) if kinds[i] != kinds[i - 1]]):
                return layer(weights, biases, to, activation="silu" if gated else None, gated=gated)
            runs = itertools.pairwise([0, *cuts, len(names)])
            layers = [layer(weights[a:b], biases[a:b], to) for a, b in runs]
            starts = [0, *itertools.accumulate(weight.shape[0] for weight in weights)]

            def side_by_side(x: Array, norm: cukern.RMSNorm) -> Array:
                out = xp.empty((*x.shape[:-1], starts[-1]), x.dtype)
                parts = xp.split(out, [starts[i] for i in cuts], axis=-1)
                for each, part in zip(layers, parts, strict=True):
                    each(x, norm=norm, out=part)
                return cukern.gated_activation(*parts) if gated else out

            return side_by_side

        def norm(name: str) -> cukern.RMSNorm:
            return cukern.RMSNorm(take(name), config["rms_norm_eps"], cast_before_weight=True)

        self.blocks = [
            (
                norm(f"{block}.input_layernorm.weight"),
                projection(*(f"{block}.self_attn.{each}_proj" for each in "qkv")),
                projection(f"{block}.self_attn.o_proj"),
                norm(f"{block}.post_attention_layernorm.weight"),
                projection(f"{block}.mlp.gate_proj", f"{block}.mlp.up_proj", gated=True),
                projection(f"{block}.mlp.down_proj"),
            )
            for block in (f"model.layers.{i}" for i in range(config["num_hidden_layers"]))
        ]
        self.last_norm = norm("model.norm.weight")
        if "lm_head.weight" in unused or not config.get("tie_word_embeddings"):
            self.head = projection("lm_head", to=None)
        if unused:
            raise NotImplementedError(f"the tensor {min(unused)} is not implemented")

        self.heads, self.slots = config["num_attention_heads"], slots
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.width = config.get("head_dim") or config["hidden_size"] // self.heads
        self.cos, self.sin = map(xp.asarray, rotary_tables(config, self.width, slots))
        shape = (len(self.blocks), 2, 1, slots, self.kv_heads, self.width)
        self.caches = xp.empty(shape, dtype)
        self.seeds, self.sampling = xp.zeros(1, np.int64), {"temperature": 0.0}

    def forward(self, ids: Array, positions: Array) -> Array:
        """Adds tokens to the cache, and gives their last hidden states. It never asks the host."""
        xp, length = self.xp, positions[-1:] + 1
        x = self.embed(ids[None])
        for block, (keys, values) in zip(self.blocks, self.caches, strict=True):
            first_norm, qkv, output, second_norm, gate_up, down = block
            heads = qkv(x, norm=first_norm).reshape(1, len(ids), -1, self.width)
            if isinstance(gate_up, cukern.QuantizedLinear):
                gate_up.prefetch()  # memory would be idle until attention ends
            q, k, v = xp.split(heads, [self.heads, self.heads + self.kv_heads], axis=2)
            q = self.rotate(q, k, v, self.cos, self.sin, positions, keys, values)
            attended = cukern.attention(q, keys, values, length).reshape(1, len(ids), -1)
            x = output(attended, residual=x)
            x = down(gate_up(x, norm=second_norm), residual=x)
        return cukern.rms_norm(x[0], **self.last_norm._asdict())

    def read(self, ids: Sequence[int]) -> Array:
        """Starts a new sequence."""
        if not 0 < len(ids) <= self.slots or not 0 <= min(ids) <= max(ids) < self.vocabulary:
            raise ValueError(f"expected 1 to {self.slots} ids below {self.vocabulary}")
        return self.forward(self.xp.asarray(ids), self.xp.arange(len(ids)))

    def surprises(self, ids: Sequence[int]) -> Array:
        """-log p of each token but the first. The perplexity is exp of their mean."""
        logs = cukern.softmax(self.head(self.read(ids)[:-1]), log=True, dtype=np.float32)
        return -logs[self.xp.arange(len(logs)), self.xp.asarray(ids[1:])]

    def choose(self, hidden: Array, out: Array | None = None) -> Array:
        """The next token. The seed moves on in the device's memory, so a graph draws afresh."""
        self.seeds += 1
        return cukern.sample(self.head(hidden[-1:]), self.seeds, out=out, **self.sampling)

    def stepper(self, token: Array, position: Array) -> Callable[[], object]:
        """A function that replaces `token` by the next, and moves `position` on."""

        def step() -> None:
            self.choose(self.forward(token, position), out=token)
            self.xp.add(position, 1, out=position)

        if self.xp is np:
            return step
        pool = cupy.cuda.MemoryPool()  # has the graph's intermediate results, so must live as long
        current = cupy.cuda.get_current_stream()
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            step()
            graph = stream.end_capture()
        current.use()  # `with` forgets a stream that use() had set
        return functools.partial(lambda _kept: graph.launch(), (pool, step))

    def generate(
        self, ids: Sequence[int], temperature: float = 0, top_p: float = 1, seed: int = 0
    ) -> Iterator[int]:
        """Tokens until the cache is full: by default, the likeliest each time."""
        self.sampling = {"temperature": temperature, "top_p": top_p}
        self.seeds[0] = np.random.default_rng(seed).integers(2**62)  # far from any other seed's run
        token = self.choose(self.read(ids))
        step = self.stepper(token, self.xp.asarray([len(ids)]))
        for position in range(len(ids), self.slots + 1):
            if (chosen := int(token[0])) < 0:
                raise ValueError("the model's logits are NaN")
            yield chosen
            if position < self.slots:
                step()


def folder_of(name: str, weights: bool = True) -> Path:
    files = ["*.json", "*.jinja", "*.model", "*.txt", *["model*.safetensors"] * weights]
    return Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))


class Chat:
    """A model from the Hub or a folder, with its tokenizer; or a file, with those of `original`."""

    def __init__(
        self,
        name: str,
        slots: int = 2048,
        to: str | None = None,
        device: str = DEVICE,
        original: str | None = None,
    ) -> None:
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig

        if Path(name).is_file() and not original:
            raise ValueError("a file needs --original, for the config and the tokenizer")
        weights = Path(name) if Path(name).is_file() else folder_of(name)
        folder = folder_of(original, weights=False) if original else weights
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.model = Llama(
            settled(config.to_dict()), cukern.load_checkpoint(weights, device=device), slots, to
        )
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        has_own = (folder / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(folder) if has_own else config
        self.ends = np.ravel(generation.eos_token_id)

    def encode(self, prompt: str) -> list[int]:
        """As a user's turn, if the model has a chat template."""
        if not self.tokenizer.chat_template:
            return list(self.tokenizer.encode(prompt))
        turns = [{"role": "user", "content": prompt}]
        encoded = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)
        return list(encoded["input_ids"])

    def answer(self, prompt: str, most: int = 200, **sampling: Any) -> Iterator[str]:
        """The text, piece by piece. `sampling` is for `Llama.generate`."""
        ids, shown = [], 0
        for token in itertools.islice(self.model.generate(self.encode(prompt), **sampling), most):
            if token in self.ends:
                return
            ids.append(token)
            text = self.tokenizer.decode(ids, skip_special_tokens=True)
            text = text.rstrip("\ufffd")  # a character may take several tokens
            yield text[shown:]
            shown = len(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer a prompt with a Llama-family model.")
    parser.add_argument("model", help="a name on the Hugging Face Hub, a folder or a GGUF file")
    parser.add_argument("prompt")
    parser.add_argument("--original", help="the model whose config and tokenizer to use")
    parser.add_argument("--to", choices=["nf4", "fp4", "int8"], help="quantize it while loading")
    parser.add_argument("--tokens", type=int, default=200, help="the most to generate")
    parser.add_argument("--slots", type=int, default=2048, help="the size of the KV cache")
    parser.add_argument("--temperature", type=float, help="0 (greedy), or with --top-p, 1")
    parser.add_argument("--top-p", type=float, default=1, help="the share of probability to keep")
    parser.add_argument("--seed", type=int, default=0, help="another gives another answer")
    given = parser.parse_args()
    temperature = float(given.top_p < 1) if given.temperature is None else given.temperature
    sampling = {"temperature": temperature, "top_p": given.top_p, "seed": given.seed}
    try:
        chat = Chat(given.model, given.slots, given.to, original=given.original)
        for piece in chat.answer(given.prompt, given.tokens, **sampling):
            print(piece, end="", flush=True)
        print()
    except KeyError as error:
        raise SystemExit(f"{given.model} has no {error}") from None
    except (NotImplementedError, OSError, ValueError, cukern.CukernError) as error:
        raise SystemExit(f"{given.model}: {error}") from None
