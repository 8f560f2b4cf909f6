"""What the rounds say of the targets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from bench.common.report import markdown_table
from bench.cpu.pages import with_spread
from bench.cpu.results import LEAST_ROUNDS, Ratio
from bench.speculation.cases import Case
from bench.speculation.turns import Turn

HEADER = (
    "Work",
    "Off, tokens a second",
    "Auto",
    "Tokens a step",
    "Ratio of whole requests",
    "Ratio",
    "Target",
    "Result",
)


def copied_share(original: str, answer: str) -> float:
    """Of the answer's words, those that the original has in the same order."""
    words = answer.split()
    blocks = SequenceMatcher(None, original.split(), words, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / max(len(words), 1)


@dataclass
class Outcome:
    """One case's turns, by round."""

    case: Case
    off: list[Turn] = field(default_factory=list)
    auto: list[Turn] = field(default_factory=list)

    def rounds(self) -> list[tuple[Turn, Turn]]:
        return list(zip(self.off, self.auto, strict=True))

    def differences(self) -> list[str]:
        return [
            f"{self.case.title}, round {number}: {plain.text!r} became {drafted.text!r}"
            for number, (off, auto) in enumerate(self.rounds(), 1)
            for plain, drafted in zip(off.answers, auto.answers, strict=True)
            if (plain.tokens, plain.text) != (drafted.tokens, drafted.text)
        ]

    def ratio(self) -> Ratio:
        doubt = "too few rounds" if len(self.auto) < LEAST_ROUNDS else None
        ratios = [auto.rate / off.rate for off, auto in self.rounds()]
        return Ratio(
            self.case.title, ratios, self.case.target, doubt="**wrong**" if self.differences() else doubt
        )

    def row(self) -> list[str]:
        ratio = self.ratio()
        return [
            ratio.name,
            with_spread([turn.rate for turn in self.off]),
            with_spread([turn.rate for turn in self.auto]),
            with_spread([turn.tokens / turn.steps for turn in self.auto], 2),
            with_spread([auto.whole_rate / off.whole_rate for off, auto in self.rounds()], 2),
            with_spread(ratio.rounds, 2),
            f"≥ {ratio.bound:g}",
            ratio.verdict,
        ]

    def copied_shares(self) -> list[float]:
        pairs = zip(self.case.requests, self.off[0].answers, strict=True)
        return [copied_share(request.original, answer.text) for request, answer in pairs if request.original]


def markdown(outcomes: Sequence[Outcome]) -> str:
    blocks = [
        markdown_table(HEADER, [outcome.row() for outcome in outcomes]),
        "Rates are those of one stream after its first token. Each figure is the rounds' median and range.\n",
    ]
    if shares := [f"{share:.0%}" for outcome in outcomes for share in outcome.copied_shares()]:
        blocks.append(f"Words that each edited text copies from its original: {', '.join(shares)}.\n")
    return "\n".join(blocks)
