"""A small GPT on characters in plain PyTorch: `torch_gpt TEXT_FILE RECIPE MODE`.

Each line on stdin is a request, as for benchmarks.contender. The recipe `nanogpt` has the settings
of nanoGPT's run for a CPU, and `ours` those of the experiment `shakespeare`.
"""

import math
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.contender import serve

CONTEXT, BATCH, STEPS, WARMUP = 64, 12, 2000, 100


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, ours: bool, size: Size) -> None:
        super().__init__()
        layers, heads, width, context = size
        self.ours, self.heads = ours, heads
        self.norm_1, self.norm_2 = (nn.LayerNorm(width, bias=False) for _ in range(2))
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.qkv, self.mixed, self.up, self.down = (nn.Linear(*n, bias=False) for n in sizes)
        for layer in (self.qkv, self.up):
            nn.init.normal_(layer.weight, std=0.02)
        for layer in (self.mixed, self.down):
            nn.init.normal_(layer.weight, std=0.02 / math.sqrt(2 * layers))
        rates = 10_000 ** -(torch.arange(0, width // heads, 2) / (width // heads))
        angles = torch.arange(context)[:, None] * torch.cat([-rates, rates])
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, x: Any) -> Any:
        parts = self.qkv(self.norm_1(x)).chunk(3, -1)
        q, k, v = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in parts)
        if self.ours:
            q, k = (y * self.cos + y.roll(y.shape[-1] // 2, -1) * self.sin for y in (q, k))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mixed(y.transpose(1, 2).flatten(2))
        y = self.up(self.norm_2(x))
        return x + self.down(functional.relu(y).square() if self.ours else functional.gelu(y))


class Gpt(nn.Module):  # type: ignore[misc]
    def __init__(self, vocabulary: int, ours: bool, size: Size) -> None:
        super().__init__()
        layers, _, width, context = size
        self.tokens = nn.Parameter(0.02 * torch.randn(vocabulary, width))
        self.places = None if ours else nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(ours, size) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)

    def forward(self, rows: Any) -> Any:
        """The mean loss of rows of `context` + 1 tokens."""
        x = functional.embedding(rows[:, :-1], self.tokens)
        x = x if self.places is None else x + self.places
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


class Script:
    def __init__(self, file: str, recipe: str, mode: str) -> None:
        torch.manual_seed(0)
        torch.set_flush_denormal(True)
        text, self._ours = Path(file).read_text("utf-8"), recipe == "ours"
        numbers = {letter: at for at, letter in enumerate(sorted(set(text)))}
        ids, cut = torch.tensor([numbers[letter] for letter in text]), int(0.9 * len(text))
        self._windows = ids[:cut].unfold(0, CONTEXT + 1, 1)
        self._test = ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)
        self._model = Gpt(len(numbers), self._ours, Size(4, 4, 128, CONTEXT))
        self._loss = torch.compile(self._model) if mode == "compile" else self._model
        weights = list(self._model.parameters())
        groups = [
            {"params": [x for x in weights if x.ndim > 1], "weight_decay": 0.1},
            {"params": [x for x in weights if x.ndim == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def _rate(self, done: int) -> float:
        fallen, top = (done - WARMUP) / (STEPS - WARMUP), 3e-3 if self._ours else 1e-3
        if done < WARMUP:
            return top * (done + 1) / (WARMUP + 1)
        return top * (1 - fallen if self._ours else 0.55 + 0.45 * math.cos(math.pi * fallen))

    def _step(self, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._loss(self._windows[torch.randint(len(self._windows), (BATCH,))]).backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def turn(self, seconds: float) -> float:
        """Rows a second. The first step compiles, or warms the caches, and does not count."""
        self._step(1e-3)
        started, steps = time.perf_counter(), 0
        while (spent := time.perf_counter() - started) < seconds:
            self._step(1e-3)
            steps += 1
        return steps * BATCH / spent

    def train(self, steps: int) -> float:
        """The loss on the last tenth."""
        for done in range(steps):
            self._step(self._rate(done))
        with torch.no_grad():
            sums = (float(self._model(rows)) * len(rows) for rows in self._test.split(64))
            return sum(sums) / len(self._test)


if __name__ == "__main__":
    serve(lambda: Script(*sys.argv[1:]))
