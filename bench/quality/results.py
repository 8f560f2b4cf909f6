"""The formats' scores, and what they say of the targets."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

from bench.common import checkpoints
from bench.common.report import Target, markdown_table, targets_table

BF16, FP8_CACHE = "bf16", "kv-fp8"
# SmolLM2's rows don't divide into groups of 128.
WEIGHTS = (BF16, "fp8", "int8", "nf4", "int4-32", "int4-64", "nvfp4", "mxfp4")
TITLES = {name: checkpoints.TITLES[name] for name in WEIGHTS} | {FP8_CACHE: "bf16, with the KV cache in FP8"}


@dataclass(frozen=True)
class Score:
    losses: list[float]  # for each window, its tokens' mean negative log-probability
    weight_bytes: int
    pool_tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(fmean(self.losses))


def cache_targets(scores: Mapping[str, Score]) -> list[Target]:
    plain, packed = scores[BF16], scores[FP8_CACHE]
    return [
        Target(
            "Perplexity with the FP8 cache, to bf16", 1.02, packed.perplexity / plain.perplexity, at_most=True
        ),
        Target(
            f"Tokens in a pool with the FP8 cache, to bf16: {packed.pool_tokens:,} and {plain.pool_tokens:,}",
            1.9,
            packed.pool_tokens / plain.pool_tokens,
        ),
    ]


def markdown(scores: Mapping[str, Score], failures: Mapping[str, str]) -> str:
    rows = [
        [
            TITLES[name],
            f"{score.weight_bytes / 1e6:.0f}",
            f"{score.perplexity:.2f}",
            "" if name == BF16 else f"{score.perplexity / scores[BF16].perplexity - 1:+.2%}",
        ]
        for name, score in scores.items()
    ]
    blocks = [
        markdown_table(["Format", "Weights, MB", "Perplexity", "Rise over bf16"], rows),
        *([targets_table(cache_targets(scores))] if FP8_CACHE in scores else []),
        *(f"Failed: {TITLES[name]}: {cause}\n" for name, cause in failures.items()),
    ]
    return "\n".join(blocks)
