"""What is measured: the cases, the models' shapes, and who runs which."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bench.common.report import OURS
from bench.common.synthetic import LLAMA32_1B, SMOLLM2_135M, Shape

LLAMA_CPP, PEFT, VLLM = PEERS = ("llama.cpp", "PEFT", "vLLM")
REQUESTS = 16
RANK = 16
PLAIN_NAMES = tuple(f"plain-{i}" for i in range(REQUESTS))
DORA_NAMES = tuple(f"dora-{i}" for i in range(REQUESTS))
OWN_HEAD_NAMES = tuple(f"head-{i}" for i in range(4))


@dataclass(frozen=True)
class Case:
    """Requests that are sent at once."""

    name: str
    heading: str
    adapters: tuple[str | None, ...] = (None,)  # one entry a request
    prompt_tokens: int = 128
    new_tokens: int = 64
    decoding_only: bool = False  # the time to the first token is taken off
    packing: str | None = None

    @property
    def counted_tokens(self) -> int:
        """What its rate counts: the generated tokens, or the prompt's where it only prefills."""
        each = self.prompt_tokens if self.new_tokens == 1 else self.new_tokens - self.decoding_only
        return len(self.adapters) * each

    @property
    def context(self) -> int:
        return ((self.prompt_tokens + self.new_tokens) // 256 + 1) * 256

    @property
    def adapter_names(self) -> list[str]:
        return [name for name in self.adapters if name]


BASE = Case("base", f"{REQUESTS} base requests", (None,) * REQUESTS)
ADAPTERS = Case("adapters", f"{REQUESTS} requests on {REQUESTS} adapters", PLAIN_NAMES)
PREFILL = Case("prefill", "Prefill of 1,024 tokens", prompt_tokens=1024, new_tokens=1)
STREAM = Case("stream", "One stream", decoding_only=True)
MAIN_CASES = (ADAPTERS, BASE, PREFILL, STREAM)

DORA = Case("dora", f"{REQUESTS} DoRA adapters", DORA_NAMES)
OWN_HEADS = Case(
    "own_heads",
    f"{REQUESTS} adapters of which {len(OWN_HEAD_NAMES)} have an own head",
    PLAIN_NAMES[len(OWN_HEAD_NAMES) :] + OWN_HEAD_NAMES,
)
NF4 = replace(STREAM, name="nf4", heading="One stream in NF4", packing="nf4")
FP8 = replace(STREAM, name="fp8", heading="One stream in FP8", packing="fp8")

# A round's turns. Those whose rates are divided by each other stand close together.
Turn = tuple[str, Case]
ALL_TURNS: tuple[Turn, ...] = (
    (LLAMA_CPP, BASE),
    (OURS, BASE),
    (OURS, ADAPTERS),
    (OURS, DORA),
    (OURS, OWN_HEADS),
    (LLAMA_CPP, ADAPTERS),
    (PEFT, ADAPTERS),
    (VLLM, ADAPTERS),
    (LLAMA_CPP, STREAM),
    (OURS, STREAM),
    (OURS, NF4),
    (OURS, FP8),
    (LLAMA_CPP, PREFILL),
    (OURS, PREFILL),
)
MAIN_TURNS = tuple(
    (system, case)
    for system, case in ALL_TURNS
    if case in MAIN_CASES and (system == OURS or case != ADAPTERS)
)


@dataclass(frozen=True)
class Size:
    """A model's shape, with the targets that depend on it."""

    name: str
    title: str
    shape: Shape
    turns: tuple[Turn, ...]
    adapters_to_base: float
    base_to_llama_cpp: float
    stream_to_llama_cpp: float
    trial_layers: int  # of the model on which the peers' settings are tried
    worker: Mapping[str, str]


SMALL = Size(
    name="135m",
    title="SmolLM2-135M's shape",
    shape=SMOLLM2_135M,
    turns=ALL_TURNS,
    adapters_to_base=0.7,
    base_to_llama_cpp=2.5,
    stream_to_llama_cpp=1.3,
    trial_layers=5,
    worker={"pool": "480MiB", "host_cache": "96MiB"},  # The run touches all of this pool.
)
LARGE = Size(
    name="1b",
    title="Llama-3.2-1B's shape",
    shape=LLAMA32_1B,
    turns=MAIN_TURNS,
    adapters_to_base=0.85,
    base_to_llama_cpp=1.5,
    stream_to_llama_cpp=1.05,
    trial_layers=2,
    worker={"pool": "768MiB", "host_cache": "96MiB"},
)
# For trying the benchmark itself. Its figures mean nothing.
TOY = replace(
    SMALL, name="toy", title="A toy shape", shape=Shape(2, 128, 256, 2, 1, 2048, True, 1e4), trial_layers=1
)
SIZES = {size.name: size for size in (SMALL, LARGE, TOY)}
