"""Conversations with a language model: its files, tokenizer and chat template."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cukern

from .adapter import load_adapter
from .decoder import Decoder
from .device import DEVICE, Array
from .families import text_config
from .generator import Generator
from .qwen_vl import Tower, VisionGenerator, patches_of, read_preprocessor
from .settings import folder_of, read_config

Turns = list[dict[str, str]]


class Chat:
    """A model from the Hub or a folder; or a GGUF file, with the settings of its `original`."""

    def __init__(
        self,
        name: str,
        slots: int = 2048,
        to: str | None = None,
        device: str = DEVICE,
        original: str | None = None,
        adapter: str | None = None,
        batch: int = 1,
        images: Sequence[Array] = (),
    ) -> None:
        from transformers import AutoTokenizer, GenerationConfig

        is_file = Path(name).is_file()
        if is_file and not original:
            raise ValueError("a file needs --original, for the config and the tokenizer")
        self.folder = folder = folder_of(original or name, weights=None)
        self.config, self.slots, self.device = read_config(folder), slots, device
        ends: Any = text_config(self.config).get("eos_token_id")  # refuses before the download
        self.tensors = cukern.load_checkpoint(name if is_file else folder_of(name), device=device)
        self.adapter = load_adapter(adapter, device) if adapter else None
        self.decoder = Decoder(self.config, self.tensors, device, to, self.adapter)
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if (folder / "generation_config.json").exists():
            ends = GenerationConfig.from_pretrained(folder).eos_token_id
        self.ends = np.ravel(ends).tolist()
        self.start(batch, images)

    def start(self, batch: int = 1, images: Sequence[Array] = ()) -> None:
        """Starts `batch` new conversations; or one that opens with uint8 RGB images."""
        self.conversations: list[Turns] = [[] for _ in range(batch)]
        if not images:
            self.generator, self.opening = Generator(self.decoder, batch, self.slots), ""
            return
        if batch > 1:
            raise NotImplementedError("a batch with images is not implemented")
        tower = Tower(self.config, self.tensors, self.device, self.adapter)
        images = [tower.xp.asarray(each) for each in images]
        patches = patches_of(images, read_preprocessor(self.folder), tower.dtype)
        self.generator = VisionGenerator(self.decoder, tower, *patches, self.slots)
        ids = [self.config[f"{each}_token_id"] for each in ("vision_start", "image", "vision_end")]
        self.opening = "".join(self.tokenizer.convert_ids_to_tokens(ids)) * len(images)

    def encode(self, turns: Turns) -> list[int]:
        """Without a chat template, the turns are one text."""
        if self.tokenizer.chat_template:
            ids = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        else:
            ids = self.tokenizer.encode("".join(turn["content"] for turn in turns))
        return (
            self.generator.expand(ids) if isinstance(self.generator, VisionGenerator) else list(ids)
        )

    def stream(self, *prompts: str, most: int = 200, **sampling: Any) -> Iterator[list[str]]:
        """Takes a turn in each conversation, and after each token gives the answers so far."""
        conversations = [
            [*turns, {"role": "user", "content": prompt if turns else self.opening + prompt}]
            for turns, prompt in zip(self.conversations, prompts, strict=True)
        ]
        steps = self.generator.generate(
            list(map(self.encode, conversations)), self.ends, **sampling
        )
        ids: list[list[int]] = [[] for _ in prompts]
        texts = [""] * len(prompts)
        for tokens in itertools.islice(steps, most):
            for row, token in tokens.items():
                ids[row].append(token)
                text = self.tokenizer.decode(ids[row], skip_special_tokens=True)
                texts[row] = text.rstrip("\ufffd")  # a character may take several tokens
            yield texts.copy()
        for turns, text in zip(conversations, texts, strict=True):
            turns.append({"role": "assistant", "content": text})
        self.conversations = conversations

    def answer(self, *prompts: str, **options: Any) -> list[str]:
        for _ in self.stream(*prompts, **options):
            pass
        return [turns[-1]["content"] for turns in self.conversations]
