"""vLLM's Triton LoRA kernels, called as its linear layers call them. peer_timing.py times them."""

import logging
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from bench.gpu.peer_files import WHEELS
from bench.gpu.peer_timing import Projection, Step, main, stand_in

PACKAGE = "vllm.lora.ops.triton_ops"


class Vllm:
    version = f"vLLM {WHEELS['vllm'].version}"

    def __init__(self, device: Any) -> None:
        self.device = device
        self.side_stream = torch.cuda.Stream() if device.type == "cuda" else None
        self.has_dependent_launch = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (
            9,
            0,
        )
        self.settings = SimpleNamespace(
            VLLM_BATCH_INVARIANT=False,
            VLLM_TUNED_CONFIG_FOLDER=None,
            VLLM_LORA_DISABLE_PDL=False,
            VLLM_LORA_ENABLE_DUAL_STREAM=False,
        )
        platform = SimpleNamespace(
            is_cuda=lambda: device.type == "cuda",
            has_device_capability=lambda wanted: (
                torch.cuda.get_device_capability(device) >= divmod(wanted, 10)
            ),
        )
        stand_in(
            {
                "vllm": {"__path__": [str(WHEELS["vllm"].folder / "vllm")], "envs": self.settings},
                "vllm.logger": {"init_logger": lambda _: SimpleNamespace(warning_once=logging.info)},
                "vllm.platforms": {"current_platform": platform},
                "vllm.triton_utils": {"tl": tl, "triton": triton},
                # Only the kernels for experts use the next two modules.
                "vllm.utils.math_utils": dict.fromkeys(["cdiv", "next_power_of_2", "prev_power_of_2"]),
                "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": None},
                "vllm.utils.torch_utils": {
                    "async_tensor_h2d": torch.tensor,
                    "direct_register_custom_op": lambda **_: None,
                },
            }
        )
        self.shrink = import_module(f"{PACKAGE}.lora_shrink_op").lora_shrink
        self.expand = import_module(f"{PACKAGE}.lora_expand_op").lora_expand
        self.metadata = import_module(f"{PACKAGE}.lora_kernel_metadata").LoRAKernelMeta

    def lay_out(self, downs: list[Any], ups: list[Any], ranks: Sequence[int]) -> tuple[Any, Any]:
        return [down[:, None] for down in downs], [up[:, None] for up in ups]

    def steps(self, projections: Sequence[Projection], ranks: Sequence[int]) -> Mapping[str, Step]:
        # It remembers weights by address, and these may lie where earlier ones did.
        for cache in ("_LORA_A_PTR_DICT", "_LORA_B_PTR_DICT"):
            getattr(sys.modules[f"{PACKAGE}.utils"], cache).clear()
        metadata = self.metadata.make(len(ranks), len(ranks), self.device)
        metadata.prepare_tensors(torch.arange(len(ranks), dtype=torch.int32, device=self.device))
        self.mapping = metadata.meta_args(len(ranks), specialize_active_lora=True)

        def step(dual_stream: bool) -> list[Any]:
            self.settings.VLLM_LORA_ENABLE_DUAL_STREAM = dual_stream  # also turns dependent launch on
            return [
                self._beside_base(each) if dual_stream else self._after_base(each) for each in projections
            ]

        dual = "dual stream and dependent launch" if self.has_dependent_launch else "dual stream"
        return {dual: partial(step, True), "one stream": partial(step, False)}

    def _apply(self, projection: Projection, outputs: Any, add: bool) -> None:
        rank = projection.ups[0].shape[-1]
        shrunk = torch.empty(len(projection.parts), len(outputs), rank, device=self.device)
        self.shrink(projection.inputs, projection.downs, shrunk, *self.mapping, 1.0)
        self.expand(shrunk, projection.ups, outputs, *self.mapping, add_inputs=add)

    def _after_base(self, projection: Projection) -> Any:
        outputs = projection.base()
        self._apply(projection, outputs, add=True)
        return outputs

    def _beside_base(self, projection: Projection) -> Any:
        side = self.side_stream
        if side is not None:
            side.wait_stream(torch.cuda.current_stream())
        outputs = projection.base()
        with torch.cuda.stream(side):
            delta = torch.zeros_like(outputs)
            self._apply(projection, delta, add=False)
        if side is not None:
            torch.cuda.current_stream().wait_stream(side)
        return outputs.add_(delta)


if __name__ == "__main__":
    main(Vllm)
