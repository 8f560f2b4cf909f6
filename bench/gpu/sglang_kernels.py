"""The runner of SGLang's triton_v2 back end, called as its linear layers call it. peer_timing.py times it."""

import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from bench.gpu.peer_files import WHEELS
from bench.gpu.peer_timing import Projection, Step, main, stand_in

# Its files use msgspec and pydantic, which a machine that can install nothing may lack.


class Struct:
    def __init_subclass__(cls, **options: bool) -> None:
        dataclass(**options)(cls)


def read_plans(architecture: str) -> Any:
    """Its table of tuned plans, as pydantic would give it: names become enums, and absent limits None."""
    plan = sys.modules["sglang.srt.lora.dense.plan"]
    enums = {"a_family": plan.AFamily, "b_family": plan.BFamily, "overlap": plan.Overlap, "phase": plan.Phase}

    def typed(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: enums[key](value) if key in enums else value for key, value in fields.items()}

    def row(fields: Mapping[str, Any]) -> Any:
        spec = typed(fields["spec"])
        absent = dict.fromkeys(plan._PlanRowModel.__annotations__)
        return SimpleNamespace(
            **absent | typed(fields) | {"spec": SimpleNamespace(model_dump=spec.copy, **spec)}
        )

    table = json.loads(Path(plan._CONFIG_DIR, f"{architecture}.plans.json").read_text())
    return SimpleNamespace(rows=[row(fields) for fields in table["rows"]])


def geometry_on_cpu(offsets: tuple[int, ...], block: int, device: Any) -> Any:
    """For the interpreter: its own function builds the same small tables, but only for a GPU."""
    build = sys.modules["sglang.kernels.ops.lora.common.lora_b"]._build_geometry
    with patch.multiple(torch.cuda, device=nullcontext, is_current_stream_capturing=lambda: False):
        return build(offsets, block, device, offsets[:-1])


class Sglang:
    version = f"SGLang {WHEELS['sglang'].version}"

    def __init__(self, device: Any) -> None:
        self.device = device
        stand_in(
            {
                "msgspec": {"Struct": Struct},
                "pydantic": {
                    "BaseModel": object,
                    "ConfigDict": dict,
                    "Field": dict,
                    "model_validator": lambda **_: lambda method: method,
                },
                "sglang": {"__path__": [str(WHEELS["sglang"].folder / "sglang")]},
                # These are imported, but a decode step of up to 512 tokens uses none of them.
                "sglang.kernels.ops.lora.moe.virtual_experts": {"_align_block_size_jit": None},
                "sglang.srt.hf_transformers": {"AutoConfig": object},
                "sglang.srt.lora.lora_config": {
                    "PRESERVED_LORA_TARGET_NAMES": set(),
                    "get_normalized_target_modules": None,
                },
                "sglang.srt.model_executor.forward_batch_info": {"ForwardBatch": object},
            }
        )
        self.plan = import_module("sglang.srt.lora.dense.plan")
        vars(self.plan)["load_plans"] = read_plans
        self.dense = import_module("sglang.srt.lora.dense.runner")
        if device.type == "cpu":
            vars(self.dense)["slice_geometry"] = geometry_on_cpu

    def lay_out(self, downs: list[Any], ups: list[Any], ranks: Sequence[int]) -> tuple[Any, Any]:
        """An adapter's parts follow each other at its own rank, and the padding comes last."""
        stacked = torch.cat(downs, dim=1)
        unused = torch.arange(max(ranks)).repeat(len(downs)) >= torch.tensor(ranks)[:, None]
        order = unused.int().argsort(dim=1, stable=True)
        return stacked[torch.arange(len(ranks))[:, None], order], torch.cat(ups, dim=1)

    def steps(self, projections: Sequence[Projection], ranks: Sequence[int]) -> Mapping[str, Step]:
        batch = len(ranks)
        runner = self.dense.DenseLoraRunner(self.dense.LoraWorkspace(), max_loras=batch, device=self.device)
        runner.begin_batch(
            token_slots=torch.arange(batch, dtype=torch.int32, device=self.device),
            lora_ranks=torch.tensor(ranks, dtype=torch.int32, device=self.device),
            scalings=torch.ones(batch, device=self.device),
            num_tokens=batch,
            phase=self.plan.Phase.DECODE,
            graph_mode=True,
        )

        # The interpreter can't run the plans for toy sizes, so it takes those for real sizes on an H100.
        on_cpu = self.device.type == "cpu"
        architecture = "sm90" if on_cpu else runner.architecture
        plans = self.plan.DensePlanTable(architecture, max(ranks))

        def apply(each: Projection) -> Any:
            offsets = (0, *itertools.accumulate(each.parts))
            sizes = (64, 4096, 4096) if on_cpu else (batch, each.inputs.shape[1], offsets[-1])
            plan = plans.plan_for(self.plan.DenseLoraKind.LINEAR, runner.phase, *sizes)
            return runner.apply(each.inputs, each.base, plan, a=each.downs, b=each.ups, offsets=offsets)

        def step() -> list[Any]:
            runner.reset_routes()  # each step sorts its tokens by adapter
            return [apply(each) for each in projections]

        return {f"triton_v2 with its {architecture} plans": step}


if __name__ == "__main__":
    main(Sglang)
