"""Starts Troupe, and reads its worker's memory."""

import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench.common.checkpoints import at_load
from bench.common.servers import troupe_cluster
from bench.cpu.cases import DORA, FP8, MAIN_CASES, NF4, OWN_HEADS, Case, Size
from bench.cpu.files import Files
from bench.cpu.systems import Conditions, Server, openai_client

# The cases that share a cluster. DoRA and own heads are apart, so that each memory row has its own worker.
CLUSTERS = {"plain": MAIN_CASES, "varied": (DORA, OWN_HEADS), "nf4": (NF4,), "fp8": (FP8,)}


@dataclass(frozen=True)
class Troupe(Server):
    worker_pid: int
    weight_bytes: int
    pool_bytes: int

    def memory(self) -> dict[str, int]:
        kib = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.worker_pid}/status").read_text())[0]
        return {"peak": 1024 * int(kib), "weights": self.weight_bytes, "pool": self.pool_bytes}


@contextmanager
def start(name: str, size: Size, cases: Sequence[Case], conditions: Conditions) -> Iterator[Troupe]:
    files = Files(size.shape)
    settings = {
        "model": files.model(cases[0].packing),
        "adapters": {name: files.adapter(name) for case in cases for name in case.adapter_names},
        "quantization": at_load(cases[0].packing),
        "peer_timeout": "1h",  # The nodes are stopped between their turns.
    }
    worker = {"devices": ["cpu"], "threads": conditions.threads, **size.worker}
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        log = folder / "state" / "logs" / "worker.log"
        try:
            with troupe_cluster(folder, settings, worker) as cluster:
                node = cluster.worker_node()
                named = re.search(r"the CPU back end uses (\w+)", log.read_text())
                instructions = named[1] if named else "an unnamed instruction set"
                yield Troupe(
                    openai_client(cluster.port, timeout=600),
                    f"this checkout, {cases[0].packing or 'bf16'}, on {instructions}, speculation off",
                    [each["pid"] for each in cluster.nodes()],
                    node["pid"],
                    node["workers"][0]["weight_bytes"],
                    node["workers"][0]["pool"]["total_bytes"],
                )
        finally:
            if log.exists():
                shutil.copy(log, conditions.logs / f"troupe-{name}.log")
