"""Turns what each part measured into the ratios of the targets."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from bench.common.report import Target, markdown_table, targets_table
from bench.gpu.scale import Scale

STEP_PARTS = ("bf16", "nf4", "fp8")


def logprob_tolerance(scale: Scale) -> float:
    """Four deviations, if each of a layer's two dozen roundings to bf16 adds its error to logits near 1."""
    return 4 * 2**-9 * math.sqrt(24 * (scale.shape.layers + 1))


class Results:
    """`parts` lacks those that failed or were not asked for."""

    def __init__(self, scale: Scale, parts: Mapping[str, Any]) -> None:
        self.scale = scale
        self.parts = parts
        self.middle = scale.batches[1]

    def wrong_answers(self) -> list[str]:
        limit = logprob_tolerance(self.scale)
        return [
            name for name in STEP_PARTS if name in self.parts and self.parts[name]["largest_error"] > limit
        ]

    def _step(self, kind: str, batch: int) -> Any:
        return self.parts["bf16"]["decode"][kind][str(batch)]

    def _floor_seconds(self, step: Any) -> Any:
        return step["bytes"] / self.parts["ceilings"]["memory_bytes_per_second"]

    def _over_floor(self, kind: str, batch: int) -> Any:
        return self._step(kind, batch)["seconds"] / self._floor_seconds(self._step(kind, batch))

    def _added_over_vllm(self, kind: str) -> Any:
        added = self._step(kind, self.middle)["seconds"] - self._step("base", self.middle)["seconds"]
        return added / self.parts["vllm"][kind]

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

    def _packed_rate(self, packing: str) -> Any:
        return self._step("base", 1)["seconds"] / self.parts[packing]["seconds"]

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
            target(
                f"Time that {middle} adapters add / vLLM's kernels",
                0.7,
                True,
                lambda: self._added_over_vllm("adapters"),
            ),
            target("The same, ranks 8 to 64 mixed", 0.5, True, lambda: self._added_over_vllm("mixed")),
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
            target("One request's decoding rate, NF4 / bf16", 1.8, False, lambda: self._packed_rate("nf4")),
            target("One request's decoding rate, FP8 / bf16", 1.4, False, lambda: self._packed_rate("fp8")),
            target("The large NF4 model: error of the memory plan, in %", 3, True, self._plan_error_percent),
        ]

    def markdown(self) -> str:
        ceilings = self.parts["ceilings"]
        sections = [
            f"{ceilings['name']}: {ceilings['memory_bytes_per_second'] / 1e9:.0f} GB/s within memory, "
            f"{ceilings['upload_bytes_per_second'] / 1e9:.1f} GB/s from the host, "
            f"{ceilings['flops'] / 1e12:.0f} TFLOP/s in bf16.\n",
            targets_table(self.targets()),
        ]
        if "bf16" in self.parts:
            rows = [
                [kind, batch, f"{1e3 * step['seconds']:.2f}", f"{1e3 * self._floor_seconds(step):.2f}"]
                for kind, steps in self.parts["bf16"]["decode"].items()
                for batch, step in steps.items()
            ]
            sections.append(markdown_table(["Decode step", "Requests", "ms", "Byte floor, ms"], rows))
        errors = [
            f"{name} {self.parts[name]['largest_error']:.3f}" for name in STEP_PARTS if name in self.parts
        ]
        if errors:
            sections.append(
                f"Largest difference from the CPU's log-probabilities: {', '.join(errors)}; "
                f"the tolerance is {logprob_tolerance(self.scale):.3f}.\n"
            )
        return "\n".join(sections)
