"""Generating tokens for a batch of sequences, with one CUDA graph for each step."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np

import cukern

from .decoder import Decoder
from .device import Array, captured

Ids = Sequence[int]


class Generator:
    """`batch` sequences of up to `slots` tokens each, and their KV caches."""

    def __init__(self, decoder: Decoder, batch: int = 1, slots: int = 2048) -> None:
        self.decoder, self.xp, self.slots = decoder, decoder.xp, slots
        self.caches = decoder.caches(batch, slots)
        self.cached: list[list[int]] = [[] for _ in range(batch)]
        """The ids that each sequence has in the caches."""
        self.seeds = self.xp.zeros((batch, 1), np.int64)

    def forget(self) -> None:
        for ids in self.cached:
            ids.clear()

    def embed(self, ids: np.ndarray, slots: np.ndarray) -> Array:
        """For the tokens of a prompt, which are on the host."""
        return self.decoder.embed(self.xp.asarray(ids))

    def locate(self, slots: Array) -> dict[str, Any]:
        """The arguments by which `rotary_append` turns and stores tokens."""
        return {"positions": slots}

    def read(self, prompts: Sequence[Ids]) -> Array:
        """The prefill. It skips the prefix that a prompt has in the KV caches already.

        Gives the hidden states of the tokens that it read, padded on the left to one length.
        """
        vocabulary = self.decoder.table.shape[0]
        if len(prompts) != len(self.cached):
            raise ValueError(f"expected {len(self.cached)} prompts, got {len(prompts)}")
        for prompt, cached in zip(prompts, self.cached, strict=True):
            if (
                not 0 < len(prompt) <= self.slots
                or not 0 <= min(prompt) <= max(prompt) < vocabulary
            ):
                raise ValueError(f"expected 1 to {self.slots} ids below {vocabulary}")
            del cached[_common_length(cached, prompt[:-1]) :]

        new = [prompt[len(cached) :] for prompt, cached in zip(prompts, self.cached, strict=True)]
        shape = len(new), max(map(len, new))
        ids, slots = np.zeros(shape, np.int64), np.full(shape, -1)  # a negative slot is padding
        for row, (prompt, tokens) in enumerate(zip(prompts, new, strict=True)):
            ids[row, -len(tokens) :] = tokens
            slots[row, -len(tokens) :] = np.arange(len(prompt))[-len(tokens) :]
        hidden = self._forward(self.embed(ids, slots), self.xp.asarray(slots))
        self.cached = [list(prompt) for prompt in prompts]
        return hidden

    def stepper(self, tokens: Array, slots: Array, **sampling: Any) -> Callable[[], object]:
        """A function that replaces `tokens`, (batch, 1), by the next ones, and moves `slots` on."""

        def step() -> None:
            self._choose(self._forward(self.decoder.embed(tokens), slots), out=tokens, **sampling)
            self.xp.add(slots, 1, out=slots)

        return step if self.xp is np else captured(step)

    def generate(
        self, prompts: Sequence[Ids], ends: Container[int] = (), seed: int = 0, **sampling: Any
    ) -> Iterator[dict[int, int]]:
        """Each step's tokens, by sequence. A sequence stops at one of `ends`, or when it is full.

        `sampling` is for `cukern.sample`, but by default the likeliest token is taken.
        """
        seeds = np.random.default_rng(seed).integers(2**62, size=self.seeds.shape)
        self.seeds[...] = self.xp.asarray(seeds)  # far apart, so that no two runs of seeds meet
        tokens = self._choose(self.read(prompts), **sampling)
        step = self.stepper(tokens, self.xp.asarray([[len(each)] for each in prompts]), **sampling)
        running: Container[int] = range(len(prompts))
        while True:
            chosen = {row: id for row, (id,) in enumerate(tokens.tolist()) if row in running}
            if min(chosen.values()) < 0:
                raise ValueError("the model's logits are NaN")
            if chosen := {row: id for row, id in chosen.items() if id not in ends}:
                yield chosen
            if not (running := [row for row in chosen if len(self.cached[row]) < self.slots]):
                return
            step()  # a sequence that has stopped goes along, in slots that it does not count
            for row in running:
                self.cached[row].append(chosen[row])

    def surprises(self, ids: Ids) -> Array:
        """-log p of each token but the first. The perplexity is exp of their mean."""
        self.forget()
        logits = self.decoder.logits(self.read([ids])[0, :-1])
        logs = cukern.softmax(logits, log=True, dtype=np.float32)
        return -logs[self.xp.arange(len(logs)), self.xp.asarray(ids[1:])]

    def _forward(self, x: Array, slots: Array) -> Array:
        return self.decoder.forward(x, self.caches, slots[:, -1] + 1, **self.locate(slots))

    def _choose(self, hidden: Array, temperature: float = 0, **options: Any) -> Array:
        """The seeds move on in the device's memory, so a graph draws afresh in each replay."""
        self.seeds += 1
        logits = self.decoder.logits(hidden[:, -1:])
        return cukern.sample(logits, self.seeds, temperature=temperature, **options)


def _common_length(first: Ids, second: Ids) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
