"""Turns what each part measured into the ratios of the targets."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from bench.common.report import OURS, Target, markdown_table, targets_table
from bench.gpu.scale import FORMATS, RANKS, Scale

STEP_PARTS = ("bf16", *FORMATS)
LONE_GAINS = {"int4": 2.2, "nf4": 1.8, "fp8": 1.4}  # over bf16, for one request
PEERS = {"vllm": "vLLM", "sglang": "SGLang"}
STEP_KINDS = {
    "base": "base",
    "adapters": "adapters of rank 16",
    "mixed": "adapters of ranks 8 to 64",
    "sampled": "base, sampled with top-p 0.9",
}


def logprob_tolerance(scale: Scale) -> float:
    """Four deviations, if each of a layer's two dozen roundings to bf16 adds its error to logits near 1."""
    return 4 * 2**-9 * math.sqrt(24 * (scale.shape.layers + 1))


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.2f}"


class Results:
    """`parts` lacks those that were not asked for, and a part lacks the figures that it didn't reach."""

    def __init__(self, scale: Scale, parts: Mapping[str, Any]) -> None:
        self.scale = scale
        self.parts = parts
        self.middle = scale.batches[1]

    def _errors(self) -> dict[str, float]:
        return {
            name: self.parts[name]["largest_error"]
            for name in STEP_PARTS
            if "largest_error" in self.parts.get(name, {})
        }

    def wrong_answers(self) -> list[str]:
        return [name for name, error in self._errors().items() if error > logprob_tolerance(self.scale)]

    def _step(self, kind: str, batch: int) -> Any:
        return self.parts["bf16"]["decode"][kind][str(batch)]

    def _floor_seconds(self, step: Any) -> Any:
        return step["bytes"] / self.parts["ceilings"]["memory_bytes_per_second"]

    def _over_floor(self, kind: str, batch: int) -> Any:
        return self._step(kind, batch)["seconds"] / self._floor_seconds(self._step(kind, batch))

    def _added_seconds(self, kind: str) -> Any:
        return self._step(kind, self.middle)["seconds"] - self._step("base", self.middle)["seconds"]

    def _added_over_peer(self, peer: str, kind: str) -> Any:
        best = min(self.parts[peer]["added_seconds"][kind].values())
        return self._added_seconds(kind) / best if best > 0 else None

    def _prefill_rate(self) -> Any:
        seconds = self.parts["bf16"]["prefill_seconds"]
        return seconds["base"] / seconds["adapters"]

    def _http_rate(self, run: str, beside: str) -> Any:
        rates = [self.parts["http"][name]["output_tokens_per_second"] for name in (run, beside)]
        return rates[0] / rates[1]

    def _miss_over_copy(self) -> Any:
        arrivals = self.parts["bf16"]["arrivals"]
        added = arrivals["miss"]["first_token_seconds"] - arrivals["hit"]["first_token_seconds"]
        return added / (arrivals["bytes"] / self.parts["ceilings"]["upload_bytes_per_second"])

    def _steps_beside_misses(self) -> Any:
        arrivals = self.parts["bf16"]["arrivals"]
        return arrivals["miss"]["step_seconds"] / arrivals["hit"]["step_seconds"]

    def _packed_rate(self, packing: str, batch: int) -> Any:
        return self._step("base", batch)["seconds"] / self.parts[packing]["decode"][str(batch)]["seconds"]

    def _plan_error_percent(self) -> Any:
        return 100 * abs(self.parts["large"]["planned_bytes"] / self.parts["large"]["taken_bytes"] - 1)

    def targets(self) -> list[Target]:
        def target(name: str, bound: float, at_most: bool, ratio: Callable[[], float]) -> Target:
            try:
                return Target(name, bound, ratio(), at_most)
            except KeyError:
                return Target(name, bound, None, at_most)

        scale, middle = self.scale, self.middle
        return [
            *(
                target(
                    f"Decode step of {batch}, {kind} / byte floor",
                    bound,
                    True,
                    partial(self._over_floor, kind, batch),
                )
                for kind, bound, batches in [("base", 1.25, (1, middle)), ("adapters", 1.35, scale.batches)]
                for batch in batches
            ),
            *(
                target(
                    f"Time that {middle} {STEP_KINDS[kind]} add / {name}'s kernels",
                    bound,
                    True,
                    partial(self._added_over_peer, peer, kind),
                )
                for peer, name in PEERS.items()
                for kind, bound in [("adapters", 0.7), ("mixed", 0.5)]
            ),
            target(
                f"Prefill rate, {4 * scale.context} tokens over 8 adapters / base",
                0.9,
                False,
                self._prefill_rate,
            ),
            target(
                f"Base rate, {scale.adapters} idle adapters / none",
                0.99,
                False,
                lambda: self._http_rate("base_beside_idle", "base"),
            ),
            target(
                f"S-LoRA's trace, {scale.adapters} adapters / 5",
                0.85,
                False,
                lambda: self._http_rate("trace_many", "trace_few"),
            ),
            target("Time that a miss adds to its first token / its copy", 1.5, True, self._miss_over_copy),
            target("Others' steps, a miss in each / a hit in each", 1.03, True, self._steps_beside_misses),
            target(
                f"Idle between decode steps, {scale.streams} streams, in %",
                3,
                True,
                lambda: 100 * self.parts["http"]["idle_share"],
            ),
            *(
                target(
                    f"Decoding rate of {batch}, {name.upper()} / bf16",
                    LONE_GAINS.get(name, 1) if batch == 1 else 1,
                    False,
                    partial(self._packed_rate, name, batch),
                )
                for name in FORMATS
                for batch in (1, *scale.batches)
            ),
            target("The large NF4 model: error of the memory plan, in %", 3, True, self._plan_error_percent),
        ]

    def _step_rows(self) -> Iterator[list[str]]:
        steps = [
            (name, batch, step)
            for kind, name in STEP_KINDS.items()
            for batch, step in self.parts.get("bf16", {}).get("decode", {}).get(kind, {}).items()
        ]
        steps += [
            (f"base in {name}", batch, step)
            for name in FORMATS
            for batch, step in self.parts.get(name, {}).get("decode", {}).items()
        ]
        for name, batch, step in steps:
            yield [name, batch, milliseconds(step["seconds"]), milliseconds(self._floor_seconds(step))]

    def _added_rows(self) -> Iterator[list[str]]:
        for kind in RANKS:
            with suppress(KeyError):
                yield [STEP_KINDS[kind], OURS, milliseconds(self._added_seconds(kind))]
            for peer in [self.parts[name] for name in PEERS if name in self.parts]:
                for mode, seconds in peer["added_seconds"].get(kind, {}).items():
                    yield [STEP_KINDS[kind], f"{peer['version']}, {mode}", milliseconds(seconds)]

    def _answers(self) -> str:
        errors = self._errors()
        verdicts = [
            f"{name} {errors[name]:.3f}" if name in errors else f"{name} **not checked**"
            for name in STEP_PARTS
            if name in self.parts
        ]
        return (
            f"Largest difference from the CPU's log-probabilities: {', '.join(verdicts) or 'not taken'}; "
            f"the tolerance is {logprob_tolerance(self.scale):.3f}.\n"
        )

    def markdown(self) -> str:
        ceilings, scale = self.parts["ceilings"], self.scale
        sections = [
            f"{ceilings['name']}: {ceilings['memory_bytes_per_second'] / 1e9:.0f} GB/s within memory, "
            f"{ceilings['upload_bytes_per_second'] / 1e9:.1f} GB/s from the host, "
            f"{ceilings['flops'] / 1e12:.0f} TFLOP/s in bf16.\n",
            f"The models have {scale.shape.layers} layers for the steps and the peers, "
            f"{scale.served_shape.layers} over HTTP, and {scale.large_shape.layers} for the large one. "
            "Speculation is off.\n",
            targets_table(self.targets()),
        ]
        if rows := list(self._step_rows()):
            sections.append(markdown_table(["Decode step", "Requests", "ms", "Byte floor, ms"], rows))
        if rows := list(self._added_rows()):
            sections.append(markdown_table([f"A step of {self.middle}", "Kernels", "Added ms"], rows))
        return "\n".join([*sections, self._answers()])
