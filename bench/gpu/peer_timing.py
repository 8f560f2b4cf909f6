"""Times what a peer's LoRA kernels add to a decode step's base products, with each token on its own adapter.

A peer may hide its kernels behind those products, so both run, in one CUDA graph. This needs PyTorch and
Triton. On the CPU, Triton's interpreter runs the kernels, which only shows that they are called rightly.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch
import triton

from bench.common.synthetic import Shape
from bench.gpu.scale import RANKS

Step = Callable[[], list[Any]]  # returns each projection's output


def stand_in(modules: Mapping[str, Mapping[str, object]]) -> None:
    """Supplies the little that a peer's files import from the rest of their package."""
    for name, members in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(members)


@dataclass(frozen=True)
class Projection:
    """A fused projection, with its adapters as the peer lays them out."""

    inputs: Any
    weight: Any
    parts: Sequence[int]
    downs: Any
    ups: Any
    expected: Any

    def base(self) -> Any:
        return torch.nn.functional.linear(self.inputs, self.weight)


class Peer(Protocol):
    version: str

    def lay_out(self, downs: list[Any], ups: list[Any], ranks: Sequence[int]) -> tuple[Any, Any]:
        """Takes each part's [adapter, rank, input] and [adapter, output, rank], padded with zeros."""

    def steps(self, projections: Sequence[Projection], ranks: Sequence[int]) -> Mapping[str, Step]:
        """A step for each of the peer's settings, by name."""


def make_projection(
    peer: Peer, width: int, parts: Sequence[int], ranks: Sequence[int], device: Any
) -> Projection:
    # The interpreter has no bf16 arithmetic.
    kind = {"device": device, "dtype": torch.bfloat16 if device.type == "cuda" else torch.float16}
    batch, padded = len(ranks), max(ranks)
    used = torch.arange(padded, device=device) < torch.tensor(ranks, device=device)[:, None]
    inputs = torch.randn(batch, width, **kind)
    weight = torch.randn(sum(parts), width, **kind).div_(width**0.5)
    downs = [torch.randn(batch, padded, width, **kind).mul_(used[:, :, None]).div_(width**0.5) for _ in parts]
    ups = [torch.randn(batch, outputs, padded, **kind).mul_(used[:, None, :]) for outputs in parts]
    deltas = [
        up.float() @ (down.float() @ inputs.float()[:, :, None]) for down, up in zip(downs, ups, strict=True)
    ]
    expected = (inputs @ weight.T).float() + torch.cat(deltas, dim=1)[:, :, 0]
    return Projection(inputs, weight, parts, *peer.lay_out(downs, ups, ranks), expected.cpu())


def replay_seconds(graph: Any) -> float:
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    began.record()
    graph.replay()
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000


def time_step(step: Step, device: Any) -> tuple[float, list[Any]]:
    """The seconds that it takes, and the outputs of the very runs that were timed."""
    if device.type == "cpu":
        began = time.perf_counter()
        outputs = step()
        return time.perf_counter() - began, outputs
    # The first run compiles. SGLang keeps its buffers by stream, so it must be on the one that is recorded.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        outputs = step()
    return statistics.median(replay_seconds(graph) for _ in range(20)), outputs


def added_seconds(peer: Peer, shape: Shape, ranks: Sequence[int], device: Any) -> Iterator[tuple[str, float]]:
    kv = shape.kv_heads * shape.head_size
    sizes = [
        (shape.hidden, [shape.hidden, kv, kv]),
        (shape.hidden, [shape.hidden]),
        (shape.hidden, [shape.intermediate] * 2),
        (shape.intermediate, [shape.hidden]),
    ]
    projections = [make_projection(peer, *size, ranks, device) for size in sizes * shape.layers]
    base, _ = time_step(lambda: [projection.base() for projection in projections], device)
    for mode, step in peer.steps(projections, ranks).items():
        seconds, outputs = time_step(step, device)
        for projection, output in zip(projections, outputs, strict=True):
            # Each of the few roundings to bf16 costs 2 ** -8 of the largest output at most.
            error = (output.float().cpu() - projection.expected).abs().max() / projection.expected.abs().max()
            if not error < 2**-6:
                sys.exit(f"{peer.version}, {mode}: an answer is wrong by {error:.3f} of the largest output")
        yield mode, seconds - base


def main(load_peer: Callable[[Any], Peer]) -> None:
    """Takes its settings as JSON, and prints all that it has as a line of JSON after each figure."""
    settings = json.loads(sys.argv[1])
    device, shape, batch = torch.device(settings["device"]), Shape(**settings["shape"]), settings["batch"]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    peer = load_peer(device)
    result: dict[str, Any] = {"version": peer.version, "triton": triton.__version__, "added_seconds": {}}
    for kind, turns in RANKS.items():
        ranks = [turns[index % len(turns)] for index in range(batch)]
        for mode, seconds in added_seconds(peer, shape, ranks, device):
            result["added_seconds"].setdefault(kind, {})[mode] = seconds
            print(json.dumps(result), flush=True)
        torch.cuda.empty_cache()  # the next adapters have other sizes, and a small card has no room for both
