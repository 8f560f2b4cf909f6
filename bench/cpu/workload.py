"""How a case is sent to a system, timed and checked."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from bench.common.reference import Reference
from bench.common.servers import BenchError
from bench.common.synthetic import FIRST_WORD, Shape
from bench.cpu.cases import Case
from bench.cpu.files import Files


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    adapter: str | None
    new_tokens: int


Answer = tuple[int, ...]
# Sends the requests all at once, and returns their greedy tokens.
Generate = Callable[[list[Request]], list[Answer]]


@dataclass(frozen=True)
class Measurement:
    rate: float
    request: Request  # the last of its first batch
    answer: Answer


def concurrently(complete: Callable[[Request], Answer]) -> Generate:
    def generate(requests: list[Request]) -> list[Answer]:
        with ThreadPoolExecutor(len(requests)) as clients:
            return list(clients.map(complete, requests))

    return generate


def measure(generate: Generate, shape: Shape, case: Case, round_index: int, seconds: float) -> Measurement:
    """Repeats the case for at least `seconds`. Within a round, every system gets the same prompts."""
    rng = np.random.default_rng([round_index, *case.name.encode()])

    def send(batch: Case) -> tuple[float, Request, Answer]:
        # New prompts each time, so that no prefix cache helps.
        prompts = rng.integers(FIRST_WORD, shape.vocab, (len(batch.adapters), batch.prompt_tokens)).tolist()
        requests = [
            Request(tuple(prompt), adapter, batch.new_tokens)
            for prompt, adapter in zip(prompts, batch.adapters, strict=True)
        ]
        start = time.perf_counter()
        answers = generate(requests)
        spent = time.perf_counter() - start
        if any(len(answer) != batch.new_tokens for answer in answers):
            raise BenchError(f"an answer does not have {batch.new_tokens} tokens")
        return spent, requests[-1], answers[-1]

    send(replace(case, prompt_tokens=2, new_tokens=2))  # wakes the system, and loads the adapters
    batches: list[tuple[float, Request, Answer]] = []
    total = 0.0
    end = time.perf_counter() + seconds
    while not batches or time.perf_counter() < end:
        batches.append(send(case))
        total += batches[-1][0] - (send(replace(case, new_tokens=1))[0] if case.decoding_only else 0)
    return Measurement(len(batches) * case.counted_tokens / total, *batches[0][1:])


@lru_cache  # Systems that agree on an answer share one pass of the reference.
def shortfall(files: Files, packing: str | None, request: Request, answer: Answer) -> float:
    adapter = files.adapter(request.adapter) if request.adapter else None
    reference = Reference(files.model(packing), files.shape, adapter, packing=packing)
    return float(reference.shortfalls(list(request.prompt), list(answer)).max())


def check(files: Files, case: Case, measurement: Measurement, on_base: bool = True) -> None:
    """Raises BenchError on a wrong answer. With `on_base`, an adapter's must also be wrong for the base."""
    request, answer, tolerance = measurement.request, measurement.answer, files.tolerance(case.packing)
    if not (worst := shortfall(files, case.packing, request, answer)) <= tolerance:
        raise BenchError(
            f"wrong answer: a token is {worst:.2f} below the best; rounding explains {tolerance:.2f}"
        )
    if (
        on_base
        and request.adapter
        and shortfall(files, case.packing, replace(request, adapter=None), answer) <= tolerance
    ):
        raise BenchError(f"the check can't tell {request.adapter} from the base model")
