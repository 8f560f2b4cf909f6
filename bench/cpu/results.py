"""A run's figures at one shape, and what they say of the targets."""

from dataclasses import dataclass, field
from statistics import median

from bench.common.report import OURS, Target
from bench.cpu.cases import (
    ADAPTERS,
    BASE,
    DORA,
    FP8,
    LLAMA_CPP,
    MAIN_CASES,
    NF4,
    OWN_HEADS,
    PEFT,
    PREFILL,
    STREAM,
    VLLM,
    Case,
    Size,
    Turn,
)
from bench.cpu.limits import Ceilings, limit_rate

LEAST_ROUNDS = 5
LIMIT = "The limit"  # It is read like one more system.
MEMORY_ROWS = {
    "plain": "Worker's peak memory, to 1.1 × (weights + pool) + 200 MB",
    "varied": "The same, with DoRA and own heads",
}


@dataclass(frozen=True)
class Ratio:
    name: str
    rounds: list[float]
    bound: float | None = None
    at_most: bool = False
    doubt: str | None = None  # why it can have no verdict

    @property
    def verdict(self) -> str:
        if self.bound is None:
            return ""
        if self.rounds and self.doubt:
            return self.doubt
        return Target(
            self.name, self.bound, median(self.rounds) if self.rounds else None, self.at_most
        ).verdict


@dataclass
class Round:
    ceilings: Ceilings
    rates: dict[Turn, float]


@dataclass
class Results:
    size: Size
    processor: str
    threads: int
    tolerance: float
    rounds: list[Round] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    settings: dict[Turn, list[str]] = field(default_factory=dict)
    failures: dict[Turn, str] = field(default_factory=dict)
    memory: dict[str, dict[str, int]] = field(default_factory=dict)  # the bytes of each cluster's worker

    def rates(self, turn: Turn) -> list[float]:
        return [rate for each in self.rounds if (rate := self._rate(each, turn))]

    def ratios(self, turn: Turn, *others: Turn) -> list[float]:
        """The turn's rate to the best of the others, within each round that has them all."""
        rows = ([self._rate(each, one) for one in (turn, *others)] for each in self.rounds)
        return [row[0] / max(row[1:]) for row in rows if all(row)]

    def nearest_to_limit(self) -> tuple[float, Turn]:
        """The largest share of the limit that any system reached in any round. Over 1, a ceiling is wrong."""
        shares = [
            (share, (system, case))
            for system, case in self.size.turns
            if case in MAIN_CASES
            for share in self.ratios((system, case), (LIMIT, case))
        ]
        return max(shares, key=lambda each: each[0], default=(0, (OURS, BASE)))

    @property
    def ceilings_hold(self) -> bool:
        return self.nearest_to_limit()[0] <= 1

    def table(self) -> list[Ratio]:
        size = self.size
        rows: list[tuple[Case, str, list[Turn], float | None]] = [
            (ADAPTERS, "the limit", [(LIMIT, ADAPTERS)], 0.65),
            (ADAPTERS, "base requests", [(OURS, BASE)], size.adapters_to_base),
            (ADAPTERS, "the better of llama.cpp and PEFT", [(LLAMA_CPP, ADAPTERS), (PEFT, ADAPTERS)], 3),
            (ADAPTERS, VLLM, [(VLLM, ADAPTERS)], 1.5),
            (BASE, LLAMA_CPP, [(LLAMA_CPP, BASE)], size.base_to_llama_cpp),
            (PREFILL, "the limit", [(LIMIT, PREFILL)], 0.7),
            (PREFILL, LLAMA_CPP, [(LLAMA_CPP, PREFILL)], 1.2),
            (STREAM, LLAMA_CPP, [(LLAMA_CPP, STREAM)], size.stream_to_llama_cpp),
            (NF4, "bf16", [(OURS, STREAM)], 1),
            (FP8, "bf16", [(OURS, STREAM)], None),
            (DORA, "plain ones", [(OURS, ADAPTERS)], None),
            (OWN_HEADS, "plain ones", [(OURS, ADAPTERS)], None),
        ]
        ratios = [
            self._ratio(f"{case.heading}, to {beside}", (OURS, case), others, bound)
            for case, beside, others, bound in rows
            if all(turn in size.turns or turn[0] == LIMIT for turn in [(OURS, case), *others])
        ]
        if (OURS, DORA) in size.turns:
            ratios += [self._memory_ratio(cluster) for cluster in MEMORY_ROWS]
        return sorted(ratios, key=lambda ratio: ratio.bound is None)

    def _rate(self, within: Round, turn: Turn) -> float:
        system, case = turn
        return (
            limit_rate(self.size.shape, case, within.ceilings)
            if system == LIMIT
            else within.rates.get(turn, 0)
        )

    def _ratio(self, name: str, turn: Turn, others: list[Turn], bound: float | None) -> Ratio:
        rounds, doubt = self.ratios(turn, *others), None
        if len(rounds) < LEAST_ROUNDS:
            doubt = "too few rounds"
        elif others[0][0] == LIMIT and not self.ceilings_hold:
            doubt = "**the limit is wrong**"
        return Ratio(name, rounds, bound, doubt=doubt)

    def _memory_ratio(self, cluster: str) -> Ratio:
        """A peak is one figure for the whole run."""
        used = self.memory.get(cluster)
        peaks = [used["peak"] / (1.1 * (used["weights"] + used["pool"]) + 200e6)] if used else []
        doubt = "too few rounds" if len(self.rounds) < LEAST_ROUNDS else None
        return Ratio(MEMORY_ROWS[cluster], peaks, 1, at_most=True, doubt=doubt)
