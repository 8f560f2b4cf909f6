"""The parts of the benchmark that run a cluster."""

import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.request import Request

from bench.common.report import progress
from bench.common.servers import CLUSTER, DIRECT, BenchError, Cluster, post, troupe_cluster
from bench.common.synthetic import ATTENTION, write_adapter
from bench.gpu.scale import Scale


@contextmanager
def serve(folder: Path, settings: Mapping[str, object], worker: Mapping[str, object]) -> Iterator[Cluster]:
    try:
        with troupe_cluster(
            folder, {"random_weights": True, "prefix_cache": False, **settings}, worker
        ) as cluster:
            yield cluster
    except (BenchError, OSError):
        for log in sorted(folder.rglob("*.log")):
            progress(f"{log.name} ends with:\n{log.read_text(errors='replace')[-4000:]}")
        raise


def load(cluster: Cluster, models: Sequence[str], *flags: object) -> Any:
    words = ["bench", cluster.file, "--json", *(f"--model={name}" for name in models), *flags]
    result = subprocess.run([CLUSTER, *map(str, words)], stdout=subprocess.PIPE, text=True)
    if not result.stdout:
        raise BenchError(f"cluster bench ended with status {result.returncode}")
    report = json.loads(result.stdout)
    if report["failed"] or report["cut_short"]:
        raise BenchError(
            f"{report['failed']} requests failed and {report['cut_short']} ended early: {report['errors']}"
        )
    return report


def base_load(cluster: Cluster, scale: Scale) -> Any:
    """The better of two runs, since the first also records graphs."""
    flags = ["--requests", scale.streams, "--concurrency", scale.streams]
    flags += ["--input-tokens", scale.stream_tokens // 2, "--output-tokens", scale.stream_tokens]
    return max(
        (load(cluster, ["base"], *flags) for _ in range(2)), key=lambda run: run["output_tokens_per_second"]
    )


def trace_load(cluster: Cluster, scale: Scale, models: Sequence[str]) -> Any:
    """More requests are in flight than the batch holds."""
    flags = ["--requests", scale.trace_requests, "--concurrency", scale.streams * 3 // 2, "--zipf", 1]
    return load(
        cluster, models, *flags, "--input-tokens", scale.trace_tokens, "--output-tokens", scale.trace_tokens
    )


def idle_share(trace: Path, streams: int) -> float:
    """Of the last run's time between and in consecutive decode steps of a nearly full batch."""
    steps = [json.loads(line) for line in trace.read_text().splitlines()]
    counted = [
        step
        for before, step in itertools.pairwise(steps[len(steps) // 2 :])
        if all(s["tokens"] == s["requests"] >= 0.9 * streams for s in (before, step))
    ]
    if not counted:
        raise BenchError(f"no two steps in a row decoded {streams} streams")
    idle = sum(step["idle_seconds"] for step in counted)
    return float(idle / (idle + sum(step["busy_seconds"] for step in counted)))


def register(cluster: Cluster, scale: Scale, folder: Path) -> list[str]:
    """S-LoRA's kind of adapter. Each source goes once the store has it, which halves the disk needed."""

    def add(seed: int) -> str:
        name = f"a{seed}"
        write_adapter(folder / name, scale.served_shape, seed, rank=8, targets=ATTENTION)
        body = json.dumps({"lora_name": name, "lora_path": str(folder / name)}).encode()
        url = f"http://127.0.0.1:{cluster.port}/v1/load_lora_adapter"
        DIRECT.open(Request(url, body, {"Content-Type": "application/json"}), timeout=600).close()
        shutil.rmtree(folder / name)
        return name

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(add, range(scale.adapters)))


def greedy(cluster: Cluster, model: str) -> Any:
    body = {"model": model, "prompt": list(range(300, 316)), "max_tokens": 4, "temperature": 0, "logprobs": 1}
    choice = post(cluster.port, "/v1/completions", body | {"ignore_eos": True})["choices"][0]
    return tuple(choice["logprobs"]["token_logprobs"])


def measure_http(scale: Scale, device: str, model: Path) -> Iterator[dict[str, Any]]:
    """Yields all that it has after each figure."""
    folder = model.parent
    sources, trace = folder / "sources", folder / "trace.jsonl"
    sources.mkdir()
    settings = {"model": model, "adapter_dirs": [sources]}
    worker = {"devices": [device], "pool": scale.capped_pool_bytes, "host_cache": scale.host_cache_bytes}
    os.environ["TROUPE_CUDA_TRACE"] = str(trace)
    try:
        with serve(folder / "cluster", settings, worker) as cluster:
            yield from measure_loads(cluster, scale, sources, trace)
    finally:
        del os.environ["TROUPE_CUDA_TRACE"]


def measure_loads(cluster: Cluster, scale: Scale, sources: Path, trace: Path) -> Iterator[dict[str, Any]]:
    result = {"base": base_load(cluster, scale)}
    if trace.exists():
        result["idle_share"] = idle_share(trace, scale.streams)
    yield result
    progress(f"registering {scale.adapters} adapters")
    names = register(cluster, scale, sources)
    result["base_beside_idle"] = base_load(cluster, scale)
    yield result

    watched = ["base", names[0], names[-1]]
    before = [greedy(cluster, name) for name in watched]
    progress("bringing each into the node's memory")
    once_each = ["--round-robin", "--requests", len(names), "--input-tokens", 1, "--output-tokens", 1]
    load(cluster, names, *once_each, "--concurrency", 32)
    trace_load(cluster, replace(scale, trace_requests=scale.trace_requests // 4), names[:5])  # records graphs
    result["trace_few"] = trace_load(cluster, scale, names[:5])
    result["trace_many"] = trace_load(cluster, scale, names)
    if len(set(before)) != len(before) or before != [greedy(cluster, name) for name in watched]:
        raise BenchError("adapters answered alike, or otherwise after the load than before it")
    yield result


def gpu_bytes_used(device: str) -> int:
    query = [
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
        f"--id={device.removeprefix('cuda:')}",
    ]
    return int(subprocess.check_output(["nvidia-smi", *query])) << 20


def measure_large_model(scale: Scale, device: str, model: Path) -> dict[str, Any]:
    """Serves five adapters on NF4 weights, and asks the driver how much memory that took."""
    folder = model.parent
    adapters = {f"a{seed}": folder / f"large-{seed}" for seed in range(5)}
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_adapter, adapters.values(), itertools.repeat(scale.large_shape), range(5)))
    measurable = device != "cpu" and shutil.which("nvidia-smi") is not None
    before = gpu_bytes_used(device) if measurable else 0

    settings = {"model": model, "quantization": "nf4", "adapters": adapters}
    worker = {"devices": [device], "pool": scale.large_pool_bytes}
    with serve(folder / "cluster", settings, worker) as cluster:
        flags = ["--round-robin", "--requests", 10, "--concurrency", 5, "--input-tokens", scale.context]
        result = {"load": load(cluster, list(adapters), *flags, "--output-tokens", scale.steps)}
        if len({greedy(cluster, name) for name in adapters}) != len(adapters):
            raise BenchError("adapters answered alike")
        if measurable:
            result["taken_bytes"] = gpu_bytes_used(device) - before
    return result
