"""The turns of the formats' benchmark, and the table and JSON that show its figures."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from bench.common.checkpoints import TITLES
from bench.common.reference import Q4_0
from bench.common.report import OURS, markdown_table
from bench.cpu.cases import ADAPTERS, LLAMA_CPP, STREAM, Case, Size, Turn
from bench.cpu.pages import key, with_spread
from bench.cpu.results import LEAST_ROUNDS, Ratio

BF16, INT4 = "bf16", "int4"
FORMATS = (BF16, "fp8", "int8", INT4, "nf4", "nvfp4", "mxfp4", Q4_0)
CASES = {case.name: case for case in (STREAM, ADAPTERS)}
# Turns whose rates are divided by each other stand close together, so bf16 is in the middle.
ORDER = ("fp8", "int8", Q4_0, INT4, BF16, "nvfp4", "mxfp4", "nf4")


def turn_of(case: Case, name: str) -> Turn:
    packed = replace(case, name=f"{case.name}-{name}", packing=None if name == BF16 else name)
    return LLAMA_CPP if name == Q4_0 else OURS, packed


def turns_of(cases: Sequence[str], formats: Sequence[str]) -> tuple[Turn, ...]:
    """No target needs llama.cpp's rate with adapters."""
    return tuple(
        turn_of(case, name)
        for case in CASES.values()
        for name in ORDER
        if case.name in cases and name in formats and (name != Q4_0 or case == STREAM)
    )


def title(name: str) -> str:
    return f"{LLAMA_CPP}'s Q4_0" if name == Q4_0 else TITLES[name]


@dataclass
class FormatResults:
    size: Size
    processor: str
    threads: int
    checked: bool
    rounds: list[dict[Turn, float]] = field(default_factory=list)
    versions: dict[Turn, str] = field(default_factory=dict)
    settings: dict[Turn, list[str]] = field(default_factory=dict)
    failures: dict[Turn, str] = field(default_factory=dict)

    def rates(self, case: Case, name: str) -> list[float]:
        turn = turn_of(case, name)
        return [rates[turn] for rates in self.rounds if turn in rates]

    def ratio(self, case: Case, name: str, other: str, bound: float | None = None) -> Ratio:
        ours, theirs = turn_of(case, name), turn_of(case, other)
        rounds = [rates[ours] / rates[theirs] for rates in self.rounds if ours in rates and theirs in rates]
        doubt = "too few rounds" if len(rounds) < LEAST_ROUNDS else None if self.checked else "not checked"
        return Ratio(f"{case.heading} in {title(name)}, to {title(other)}", rounds, bound, doubt=doubt)

    def targets(self) -> list[Ratio]:
        """Those of the turns that were asked for."""
        rows = [(STREAM, INT4, BF16, 1.9), (STREAM, INT4, Q4_0, 0.9)]
        rows += [(ADAPTERS, name, BF16, 0.9) for name in FORMATS if name != BF16]
        return [
            self.ratio(case, name, other, bound)
            for case, name, other, bound in rows
            if {turn_of(case, name), turn_of(case, other)} <= set(self.size.turns)
        ]

    def markdown(self) -> str:
        def cells(case: Case, name: str) -> list[str]:
            ratios = [] if name == BF16 else self.ratio(case, name, BF16).rounds
            return [with_spread(self.rates(case, name)), with_spread(ratios, 2)]

        header = [cell for case in CASES.values() for cell in (case.heading, "To bf16")]
        rates = [
            [title(name), *row]
            for name in FORMATS
            if any(row := [cell for case in CASES.values() for cell in cells(case, name)])
        ]
        targets = [[t.name, f"≥ {t.bound}", with_spread(t.rounds, 2), t.verdict] for t in self.targets()]
        blocks = [
            f"{self.processor}, {self.threads} threads, {len(self.rounds)} rounds, speculation off.\n",
            markdown_table(["Tokens a second", *header], rates),
            *([markdown_table(["Ratio", "Target", "Measured", "Result"], targets)] if targets else []),
            *(f"{turn[0]}'s settings: `{' '.join(words)}`\n" for turn, words in self.settings.items()),
            *(f"Dropped: {key(turn)}: {cause}\n" for turn, cause in self.failures.items()),
        ]
        return "\n".join(blocks)

    def as_json(self) -> str:
        content = {
            "shape": asdict(self.size.shape),
            "processor": self.processor,
            "threads": self.threads,
            "checked": self.checked,
            "versions": {key(turn): version for turn, version in self.versions.items()},
            "settings": {key(turn): " ".join(words) for turn, words in self.settings.items()},
            "failures": {key(turn): cause for turn, cause in self.failures.items()},
            "rounds": [{key(turn): round(rate, 2) for turn, rate in each.items()} for each in self.rounds],
        }
        return json.dumps(content, indent=1) + "\n"
