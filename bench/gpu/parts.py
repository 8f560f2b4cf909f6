"""The parts of the benchmark. Each yields all that it has after each figure."""

import json
import os
import subprocess
from collections.abc import Generator, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from bench.common.servers import CLUSTER, PRIVATE, ROOT, BenchError
from bench.common.synthetic import write_description
from bench.gpu import served
from bench.gpu.peer_files import WHEELS
from bench.gpu.scale import FORMATS, Scale

PARTS = ("bf16", "vllm", "sglang", *FORMATS, "http", "large")


class Unavailable(Exception):
    """This machine lacks what a part needs."""


def ask(command: list[str], settings: Mapping[str, object], env: Mapping[str, str]) -> Iterator[Any]:
    """Runs a program that takes JSON and prints lines of JSON."""
    with subprocess.Popen(
        [*command, json.dumps(settings)], stdout=subprocess.PIPE, text=True, env={**os.environ, **env}
    ) as process:
        try:
            yield from (json.loads(line) for line in process.stdout or () if line.startswith("{"))
            if process.wait() != 0:
                raise BenchError(f"{Path(command[0]).name} ended with status {process.returncode}")
        finally:
            process.kill()


def run_steps(part: str, scale: Scale, device: str, model: Path) -> Iterator[Any]:
    settings = asdict(scale) | {"device": device, "model": str(model)}
    libraries = f"{ROOT / 'build' / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return ask([str(CLUSTER.with_name("gpu_steps")), part], settings, {"LD_LIBRARY_PATH": libraries})


@dataclass(frozen=True)
class Bench:
    scale: Scale
    device: str
    peer_device: str
    peer_python: str

    def measure(self, part: str, folder: Path) -> Generator[Any, None, None]:
        scale, model = self.scale, folder / "model"
        shape = {"http": scale.served_shape, "large": scale.large_shape}.get(part, scale.shape)
        if shape.layers == 0:
            raise Unavailable("the device, the RAM or the disk has no room for even one layer")
        if part in WHEELS:
            yield from self._peer(part)
            return
        write_description(model, shape)
        if part == "http":
            yield from served.measure_http(scale, self.device, model)
        elif part == "large":
            (plan,) = run_steps(
                "nf4-plan", replace(scale, pool_bytes=scale.large_pool_bytes), self.device, model
            )
            yield plan | served.measure_large_model(scale, self.device, model)
        else:
            yield from run_steps(part, scale, self.device, model)

    def _peer(self, name: str) -> Iterator[Any]:
        probe = "from importlib.util import find_spec; assert find_spec('torch') and find_spec('triton')"
        if subprocess.run([self.peer_python, "-c", probe], capture_output=True).returncode != 0:
            raise Unavailable(f"{self.peer_python} lacks PyTorch or Triton; name another with --peer-python")
        try:
            WHEELS[name].fetch()
        except BenchError as failure:
            raise Unavailable(failure) from failure
        settings = {
            "device": self.peer_device,
            "shape": asdict(self.scale.shape),
            "batch": self.scale.batches[1],
        }
        env = PRIVATE | {"TRITON_INTERPRET": str(int(self.peer_device == "cpu"))}
        return ask([self.peer_python, "-m", f"bench.gpu.{name}_kernels"], settings, env)
