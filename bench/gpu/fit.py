"""Fits the benchmark to a machine by taking layers from its models.

All layers are alike, so every kernel keeps its real shape and every batch its real size.
"""

import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from bench.common.synthetic import ALL_PROJECTIONS, ATTENTION, Shape
from bench.gpu.scale import RANKS, Scale

BF16_BYTES = 2
NF4_BYTES = 0.5 + 4 / 64  # a weight's code, and its share of its block's scale
USABLE = 0.95  # of what is free; the engine leaves a margin, and the rest is rounding to pages and files


@dataclass(frozen=True)
class Room:
    """What is free, in bytes."""

    device: int
    ram: int
    disk: int
    disk_is_ram: bool


def free_ram() -> int:
    """A container's limit counts too, if it has one."""
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    limits = [int(fields["MemAvailable:"]) << 10]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def measure_room(device_bytes: int, scratch: Path) -> Room:
    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", scratch], text=True).strip()
    return Room(device_bytes, free_ram(), shutil.disk_usage(scratch).free, kind == "tmpfs")


def adapter_bytes(layer: Shape, rank: float, targets: Sequence[str] = ALL_PROJECTIONS) -> float:
    widths = [
        outputs + inputs for path, outputs, inputs in layer.projections() if path.endswith(tuple(targets))
    ]
    return BF16_BYTES * rank * sum(widths)


def step_pool_bytes(scale: Scale, shape: Shape) -> float:
    """What the largest of the timed batches holds. Its first requests decode while the last ones prefill."""
    tokens = scale.context + 4 * scale.steps
    request = tokens * shape.layers * 2 * shape.kv_heads * shape.head_size * BF16_BYTES
    mean_rank = sum(RANKS["mixed"]) / len(RANKS["mixed"])
    return max(
        scale.batches[2] * (request + adapter_bytes(shape, max(RANKS["adapters"]))),
        scale.batches[1] * (request + adapter_bytes(shape, mean_rank)),
    )


def fit(scale: Scale, room: Room) -> Scale:
    """A shape is left with no layers if not even one fits."""

    def left(free: int, tables_of: Shape | None = None) -> float:
        tables = 2 * BF16_BYTES * tables_of.vocab * tables_of.hidden if tables_of else 0
        return USABLE * free - scale.reserved_bytes - tables

    def deepest(shape: Shape, *limits: float) -> Shape:
        return replace(shape, layers=max(0, int(min(shape.layers, *limits))))

    layer = replace(scale.shape, layers=1)
    weights = BF16_BYTES * layer.layer_parameters()
    padded_adapters = scale.batches[1] * adapter_bytes(layer, max(RANKS["mixed"]))  # as the peers hold them
    steps = deepest(
        scale.shape,
        left(room.device, layer) / (weights + max(step_pool_bytes(scale, layer), padded_adapters)),
        (left(room.ram, layer) - scale.checker_pool_bytes) / weights,
    )

    pool, cache = (
        total // scale.served_shape.layers for total in (scale.capped_pool_bytes, scale.host_cache_bytes)
    )
    store = 1.1 * scale.adapters * adapter_bytes(layer, 8, ATTENTION)  # with the sources on their way into it
    served = deepest(
        scale.served_shape,
        left(room.device, layer) / (weights + pool),
        left(room.ram) / (cache + store * room.disk_is_ram),
        USABLE * room.disk / store,
    )

    large_layer = replace(scale.large_shape, layers=1)
    large_pool = scale.large_pool_bytes // scale.large_shape.layers
    large_adapters = 5 * adapter_bytes(large_layer, 16)
    large = deepest(
        scale.large_shape,
        left(room.device, large_layer) / (NF4_BYTES * large_layer.layer_parameters() + large_pool),
        left(room.ram) / (4 * large_adapters),  # a node's cache may take a quarter
        USABLE * room.disk / (2 * large_adapters),
    )
    return replace(
        scale,
        shape=steps,
        served_shape=served,
        capped_pool_bytes=pool * served.layers,
        host_cache_bytes=cache * served.layers,
        large_shape=large,
        large_pool_bytes=large_pool * large.layers,
    )
