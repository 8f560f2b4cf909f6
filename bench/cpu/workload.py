"""What every system is asked to do, and how it is timed and checked."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np

from bench.common.reference import Reference, bf16_tolerance
from bench.common.servers import BenchError
from bench.common.synthetic import FIRST_WORD, SMOLLM2_135M, write_adapter, write_model

SHAPE = SMOLLM2_135M
REQUESTS = 16
PROMPT_TOKENS = 128
NEW_TOKENS = 64
RANK = 16

PLAIN = [f"plain-{i}" for i in range(REQUESTS)]
DORA = [f"dora-{i}" for i in range(REQUESTS)]
OWN_HEADS = [f"head-{i}" for i in range(4)]

# The adapter of each request of a batch.
BATCHES: dict[str, Sequence[str | None]] = {
    "base": [None] * REQUESTS,
    "adapters": PLAIN,
    "dora": DORA,
    "own_heads": PLAIN[len(OWN_HEADS) :] + OWN_HEADS,
}
DECODING = "decoding"
# The same on a quantised base, by the name of its packing.
PACKINGS = ("nf4", "fp8")


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    adapter: str | None
    new_tokens: int


# The time to the last answer, with the last request and its answer.
Round = tuple[float, Request, list[int]]
# Sends the requests all at once, and returns their greedy tokens.
Generate = Callable[[list[Request]], list[list[int]]]


def concurrently(complete: Callable[[Request], list[int]]) -> Generate:
    def generate(requests: list[Request]) -> list[list[int]]:
        with ThreadPoolExecutor(len(requests)) as clients:
            return list(clients.map(complete, requests))

    return generate


class Workload:
    def __init__(self, folder: Path, threads: int, seconds: float) -> None:
        self.folder = folder
        self.threads = threads
        self.seconds = seconds
        self.model = folder / "model"
        self.rng = np.random.default_rng(0)
        write_model(self.model, SHAPE)
        for seed, name in enumerate(PLAIN + DORA + OWN_HEADS):
            write_adapter(
                self.adapter(name), SHAPE, seed, RANK, dora=name in DORA, own_head=name in OWN_HEADS
            )
        self.tolerance = bf16_tolerance(self.model, SHAPE, self._prompt(NEW_TOKENS))

    def adapter(self, name: str) -> Path:
        return self.folder / "adapters" / name

    def measure(self, generate: Generate, kind: str) -> list[float]:
        """Generated tokens a second, in each round. Raises BenchError on a wrong answer."""
        if kind not in BATCHES:
            return self._measure_decoding(generate, kind if kind in PACKINGS else None)
        self._time(generate, BATCHES[kind], 8, 2)  # loads the adapters
        runs = self._repeat(self.seconds, generate, BATCHES[kind], NEW_TOKENS)
        self._check(*runs[-1][1:])
        return [REQUESTS * NEW_TOKENS / seconds for seconds, _, _ in runs]

    def _measure_decoding(self, generate: Generate, packing: str | None) -> list[float]:
        """The time to a first token is taken off, which leaves the decoding alone."""
        prefill = median(seconds for seconds, _, _ in self._repeat(self.seconds / 8, generate, [None], 1))
        runs = self._repeat(self.seconds / 2, generate, [None], NEW_TOKENS)
        self._check(*runs[-1][1:], packing)
        return [(NEW_TOKENS - 1) / (seconds - prefill) for seconds, _, _ in runs]

    def _repeat(
        self, seconds: float, generate: Generate, adapters: Sequence[str | None], new_tokens: int
    ) -> list[Round]:
        rounds: list[Round] = []
        while not rounds or sum(spent for spent, _, _ in rounds) < seconds:
            rounds.append(self._time(generate, adapters, PROMPT_TOKENS, new_tokens))
        return rounds

    def _prompt(self, length: int) -> list[int]:
        """A new one each time, so that no prefix cache helps."""
        return [int(token) for token in self.rng.integers(FIRST_WORD, SHAPE.vocab, length)]

    def _time(
        self, generate: Generate, adapters: Sequence[str | None], prompt_tokens: int, new_tokens: int
    ) -> Round:
        requests = [Request(self._prompt(prompt_tokens), adapter, new_tokens) for adapter in adapters]
        start = time.perf_counter()
        answers = generate(requests)
        seconds = time.perf_counter() - start
        if any(len(answer) != new_tokens for answer in answers):
            raise BenchError(f"an answer does not have {new_tokens} tokens")
        return seconds, requests[-1], answers[-1]

    def _check(self, request: Request, answer: list[int], packing: str | None = None) -> None:
        def worst(adapter: str | None) -> float:
            reference = Reference(
                self.model, SHAPE, self.adapter(adapter) if adapter else None, packing=packing
            )
            return float(reference.shortfalls(request.prompt, answer).max())

        if (shortfall := worst(request.adapter)) > self.tolerance:
            raise BenchError(
                f"wrong answer: a token is {shortfall:.2f} below the best; bf16 explains {self.tolerance:.2f}"
            )
        if request.adapter and worst(None) <= self.tolerance:
            raise BenchError(f"the check can't tell {request.adapter} from the base model")
