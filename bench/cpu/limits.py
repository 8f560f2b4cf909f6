"""The machine's ceilings, and the least time that they allow a case."""

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cache

from bench.common.servers import CLUSTER
from bench.common.synthetic import Shape
from bench.cpu.cases import RANK, Case

BF16_BYTES = 2


@dataclass(frozen=True)
class Ceilings:
    """Operations a second by each way of multiplying (0: the processor lacks it), and bytes a second."""

    fp32: float
    bf16: float
    onednn: float
    reads: float

    @property
    def flops(self) -> float:
        return max(self.fp32, self.bf16, self.onednn)

    def higher(self, other: "Ceilings") -> "Ceilings":
        return Ceilings(**{name: max(rate, vars(other)[name]) for name, rate in vars(self).items()})


def measure_ceilings(shape: Shape, threads: int) -> Ceilings:
    def run(program: str, *arguments: int) -> dict[str, float]:
        command = [str(word) for word in (CLUSTER.with_name(program), *arguments)]
        env = os.environ | {"OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "true"}
        return dict(json.loads(subprocess.check_output(command, env=env)))

    # The caches keep at least as large a part of this block as they do of the weights.
    block = min(2**30, BF16_BYTES * (shape.layer_parameters() + shape.vocab * shape.hidden))
    products = sorted({(outputs, inputs) for _, outputs, inputs in shape.projections()})
    return Ceilings(**run("cpu_ceilings", threads, block), **run("onednn_ceiling", *sum(products, ())))


def step_cost(shape: Shape, case: Case, cached: int, new: int) -> tuple[int, int]:
    """The operations and bytes of a step that adds `new` tokens to each request's `cached`."""
    requests, layers, head = len(case.adapters), shape.layer_parameters(), shape.vocab * shape.hidden
    adapter = sum(RANK * (outputs + inputs) for _, outputs, inputs in shape.projections())
    # Each token meets the key and the value of every token up to itself.
    meetings = new * cached + new * (new + 1) // 2
    attention = 2 * shape.layers * shape.hidden * meetings
    kv = 2 * shape.layers * shape.kv_heads * shape.head_size * (cached + new)

    multiplications = requests * (new * layers + attention + head) + len(case.adapter_names) * new * adapter
    numbers = layers + head + len(set(case.adapter_names)) * adapter + requests * kv
    return 2 * multiplications, BF16_BYTES * numbers


@cache
def limit_rate(shape: Shape, case: Case, ceilings: Ceilings) -> float:
    """The case's rate if each step took only its arithmetic's time or its bytes', whichever is longer."""
    steps = [] if case.decoding_only else [step_cost(shape, case, 0, case.prompt_tokens)]
    steps += [step_cost(shape, case, case.prompt_tokens + i, 1) for i in range(case.new_tokens - 1)]
    return case.counted_tokens / sum(
        max(flops / ceilings.flops, size / ceilings.reads) for flops, size in steps
    )
