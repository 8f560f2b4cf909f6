"""What calls return. All of it can be pickled."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ._link import Result

_REASONS: dict[str, Literal["length", "abort"]] = {"length": "length", "aborted": "abort"}


@dataclass
class Piece:
    """Some tokens of an answer."""

    text: str = ""
    """Whole characters, with no stop string."""
    token_ids: list[int] = field(default_factory=list)
    """With the stop token, if one ends them."""
    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """For each token, the likeliest ids in order, as many as were asked for."""
    finish_reason: Literal["length", "stop", "abort"] | None = None
    """None until the answer ends."""

    def _add(self, update: Result) -> None:
        tokens = update["tokens"]
        self.text += "".join(token["delta"] for token in tokens)
        self.token_ids += [token["piece"]["id"] for token in tokens]
        self.logprobs += [token["piece"]["logprob"] for token in tokens]
        self.top_logprobs += [_alternatives(token) for token in tokens]
        if finish := update["finish"]:
            self.finish_reason = _REASONS.get(finish["reason"], "stop")


@dataclass
class Answer(Piece):
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    """With score_prompt: of each of the prompt's tokens but the first."""
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    cached_tokens: int = 0
    """Of the prompt."""
    seed: int = 0
    version: int = 0
    """Of the adapter that answered; 0 for the base model."""
    fingerprint: str = ""
    """The hash of that version's content, or "base"."""
    warnings: list[str] = field(default_factory=list)

    def _add(self, update: Result) -> None:
        super()._add(update)
        if start := update["start"]:
            for name in ["prompt_token_ids", "seed", "version", "fingerprint", "warnings"]:
                setattr(self, name, start[name])
        for token in update["prompt"][1:]:
            self.prompt_logprobs.append(token["piece"]["logprob"])
            self.prompt_top_logprobs.append(_alternatives(token))
        if finish := update["finish"]:
            self.cached_tokens = finish["cached_tokens"]


def _alternatives(token: dict[str, Any]) -> dict[int, float]:
    return {piece["id"]: piece["logprob"] for piece in token["top"]}


@dataclass(frozen=True)
class Adapter:
    """One version of a name."""

    name: str
    version: int
    """Counts from 1."""
    fingerprint: str
    """The hash of its content."""
    source: str
    bytes: int
    created: int
    """Unix time."""
    note: str
    traffic: float
    """Its share of the name's requests; 0 if it is staged."""
    warnings: list[str]
    """Only from push()."""


def adapter_of(fields: dict[str, Any]) -> Adapter:
    return Adapter(**{name: fields[name] for name in Adapter.__dataclass_fields__})
