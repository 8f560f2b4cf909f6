"""Measures Troupe on a GPU against its targets, and checks its answers."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench.common.report import progress
from bench.common.servers import CLUSTER, PRIVATE, ROOT, BenchError, run_benchmark
from bench.common.synthetic import write_description
from bench.gpu import served, vllm_files
from bench.gpu.results import Results
from bench.gpu.scale import FULL, TINY, Scale

PARTS = ("bf16", "vllm", "nf4", "fp8", "http", "large")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/gpu/run", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--device", default="cuda:0", help="cuda:N, or with --tiny also cpu")
    add("--tiny", action="store_true", help="try every part at toy sizes; the figures mean nothing")
    add("--scratch", type=Path, help="where the store may take 30 GB; default: the temporary folder")
    add("--peer-python", default="python3", help="an interpreter that has PyTorch and Triton")
    add("--out", type=Path, default=ROOT / "build" / "bench-results", help="for the results and the logs")
    arguments = parser.parse_args()
    if arguments.device == "cpu" and not arguments.tiny:
        parser.error("--device cpu needs --tiny; bench/cpu/run measures a CPU")
    return arguments


def ask(command: list[str], settings: Mapping[str, object], env: Mapping[str, str]) -> Any:
    """Runs a program that takes JSON and prints JSON."""
    result = subprocess.run(
        [*command, json.dumps(settings)], stdout=subprocess.PIPE, env={**os.environ, **env}
    )
    if result.returncode != 0:
        raise BenchError(f"{Path(command[0]).name} ended with status {result.returncode}")
    return json.loads(result.stdout)


def measure_steps(part: str, scale: Scale, device: str, model: Path) -> Any:
    settings = asdict(scale) | {"device": device, "model": str(model)}
    libraries = f"{ROOT / 'build' / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    return ask([str(CLUSTER.with_name("gpu_steps")), part], settings, {"LD_LIBRARY_PATH": libraries})


def measure_vllm(scale: Scale, device: str, python: str) -> Any:
    if subprocess.run([python, "-c", "import triton"], capture_output=True).returncode != 0:
        raise BenchError(f"{python} has no Triton; name another with --peer-python")
    vllm_files.fetch()
    settings = {"device": device, "shape": asdict(scale.shape), "batch": scale.batches[1]}
    env = PRIVATE | {"TRITON_INTERPRET": str(int(device == "cpu"))}
    return ask([python, "-m", "bench.gpu.vllm_kernels"], settings, env)


def measure_large_model(scale: Scale, device: str, model: Path, out: Path) -> Any:
    write_description(model, scale.large_shape)
    plan = measure_steps("nf4-plan", replace(scale, pool_bytes=scale.large_pool_bytes), device, model)
    return plan | served.measure_large_model(scale, device, model, out)


def measure(arguments: argparse.Namespace, folder: Path) -> int:
    scale, device, model = TINY if arguments.tiny else FULL, arguments.device, folder / "model"
    write_description(model, scale.shape)
    others: dict[str, Callable[[], Any]] = {
        "vllm": lambda: measure_vllm(scale, device, arguments.peer_python),
        "http": lambda: served.measure_http(scale, device, model, arguments.scratch or folder, arguments.out),
        "large": lambda: measure_large_model(scale, device, folder / "large", arguments.out),
    }
    parts = {"ceilings": measure_steps("ceilings", scale, device, model)}
    results = Results(scale, parts)
    failures: dict[str, str] = {}
    seconds = {}
    for name in arguments.parts:
        progress(f"measuring {name}")
        began = time.monotonic()
        try:
            parts[name] = others[name]() if name in others else measure_steps(name, scale, device, model)
        except (BenchError, OSError) as error:
            progress(f"{name} failed: {error}")
            failures[name] = str(error)
        seconds[name] = round(time.monotonic() - began, 1)
        failures |= dict.fromkeys(results.wrong_answers(), "its answers are wrong")
        # After each part, so that a run that is cut short leaves what it has.
        targets = [asdict(target) for target in results.targets()]
        report = {
            "scale": asdict(scale),
            "targets": targets,
            "failures": failures,
            "seconds": seconds,
            **parts,
        }
        (arguments.out / "gpu.json").write_text(json.dumps(report, indent=2))
        (arguments.out / "gpu.md").write_text(results.markdown())

    print(results.markdown())
    for name, cause in failures.items():
        print(f"{name} failed: {cause}")
    return 1 if failures.keys() - {"vllm"} else 0  # the peer is optional


def main() -> int:
    arguments = parse_arguments()
    arguments.out = arguments.out.resolve()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        return measure(arguments, Path(folder))


if __name__ == "__main__":
    run_benchmark("bench/gpu/run", main)
