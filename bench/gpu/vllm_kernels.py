"""Times vLLM's Triton LoRA kernels in a CUDA graph: a decode step's worth, each token on its own adapter.

Needs PyTorch and Triton. On the CPU, Triton's interpreter runs them, which only shows that this file works.
"""

import json
import logging
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from bench.common.synthetic import Shape
from bench.gpu import vllm_files


def load_kernels(device: torch.device) -> SimpleNamespace:
    """The five files as they are. The little that they take from the rest of vLLM is given its defaults."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    number = 10 * capability[0] + capability[1]
    logger = logging.getLogger("vllm")
    surroundings: dict[str, dict[str, object]] = {
        "vllm": {
            "envs": SimpleNamespace(
                VLLM_BATCH_INVARIANT=False,
                VLLM_TUNED_CONFIG_FOLDER=None,
                VLLM_LORA_DISABLE_PDL=False,
                VLLM_LORA_ENABLE_DUAL_STREAM=False,
            )
        },
        "vllm.logger": {"init_logger": lambda _: SimpleNamespace(warning_once=logger.info)},
        "vllm.platforms": {
            "current_platform": SimpleNamespace(
                is_cuda=lambda: device.type == "cuda",
                has_device_capability=lambda wanted: number >= wanted,
                is_device_capability=lambda wanted: number == wanted,
            )
        },
        "vllm.triton_utils": {"tl": tl, "triton": triton},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.torch_utils": {
            "async_tensor_h2d": torch.tensor,
            "direct_register_custom_op": lambda **_: None,
        },
    }
    for name, members in surroundings.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)
    sys.modules["vllm"].__path__ = [str(vllm_files.FOLDER / "vllm")]
    package = vllm_files.PACKAGE.replace("/", ".")
    return SimpleNamespace(
        shrink=import_module(f"{package}.lora_shrink_op").lora_shrink,
        expand=import_module(f"{package}.lora_expand_op").lora_expand,
        metadata=import_module(f"{package}.lora_kernel_metadata").LoRAKernelMeta,
    )


@dataclass(frozen=True)
class Projection:
    """A fused projection. Each part's adapters are stacked, and padded to the largest rank."""

    inputs: Any
    downs: list[Any]
    ups: list[Any]
    shrunk: Any
    outputs: Any

    def largest_error(self) -> float:
        """After one run, relative to the largest output."""
        x = self.inputs.float()[:, :, None]
        parts = [
            up[:, 0].float() @ (down[:, 0].float() @ x) for down, up in zip(self.downs, self.ups, strict=True)
        ]
        expected = torch.cat(parts, dim=1)[:, :, 0]
        return float((self.outputs.float() - expected).abs().max() / expected.abs().max())


def make_projection(
    inputs: int, parts: Sequence[int], ranks: Sequence[int], device: torch.device
) -> Projection:
    # The interpreter has no bf16 arithmetic.
    kind = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else torch.float16}
    batch, padded = len(ranks), max(ranks)
    used = torch.arange(padded, device=device) < torch.tensor(ranks, device=device)[:, None]
    return Projection(
        inputs=torch.randn(batch, inputs, **kind),
        downs=[
            torch.randn(batch, 1, padded, inputs, **kind) * used[:, None, :, None] / inputs**0.5
            for _ in parts
        ],
        ups=[torch.randn(batch, 1, outputs, padded, **kind) * used[:, None, None, :] for outputs in parts],
        shrunk=torch.zeros(len(parts), batch, padded, device=device),
        outputs=torch.zeros(batch, sum(parts), **kind),
    )


def seconds_of(step: Callable[[], None], device: torch.device) -> float:
    if device.type == "cpu":
        began = time.perf_counter()
        step()
        return time.perf_counter() - began
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return float(statistics.median(replay_seconds(graph) for _ in range(20)))


def replay_seconds(graph: Any) -> float:
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    graph.replay()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000


def measure(kernels: SimpleNamespace, shape: Shape, ranks: Sequence[int], device: torch.device) -> float:
    kv = shape.kv_heads * shape.head_size
    sizes = [
        (shape.hidden, [shape.hidden, kv, kv]),
        (shape.hidden, [shape.hidden]),
        (shape.hidden, [shape.intermediate] * 2),
        (shape.intermediate, [shape.hidden]),
    ]
    projections = [make_projection(*size, ranks, device) for size in sizes * shape.layers]
    metadata = kernels.metadata.make(len(ranks), len(ranks), device)
    metadata.prepare_tensors(torch.arange(len(ranks), dtype=torch.int32, device=device))
    mapping = metadata.meta_args(len(ranks), specialize_active_lora=True)

    def step() -> None:
        for p in projections:
            kernels.shrink(p.inputs, p.downs, p.shrunk, *mapping, 1.0)
            kernels.expand(p.shrunk, p.ups, p.outputs, *mapping, add_inputs=True)

    step()  # also compiles
    # Rounding the intermediate and the output to bf16 costs 2 ** -8 at most.
    if not all(p.largest_error() < 2**-6 for p in projections[: len(sizes)]):
        sys.exit("vLLM's kernels gave wrong answers")
    return seconds_of(step, device)


def main() -> None:
    settings = json.loads(sys.argv[1])
    device, shape, batch = torch.device(settings["device"]), Shape(**settings["shape"]), settings["batch"]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    kernels = load_kernels(device)
    result: dict[str, object] = {"version": f"vLLM {vllm_files.VERSION}, Triton {triton.__version__}"}
    for name, ranks in {"adapters": [16], "mixed": [8, 16, 32, 64]}.items():
        result[name] = measure(kernels, shape, [ranks[i % len(ranks)] for i in range(batch)], device)
        # It remembers weights by address, and the next ones may get the same.
        for cache in ("_LORA_A_PTR_DICT", "_LORA_B_PTR_DICT"):
            getattr(sys.modules["vllm.lora.ops.triton_ops.utils"], cache).clear()
    print(json.dumps(result))


if __name__ == "__main__":
    main()
