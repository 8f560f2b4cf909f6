"""Times a push up to its first token, and the answers of one prompt against its prefill, on two workers.

The model has SmolLM2-135M's shape, with random weights.
"""

import argparse
import itertools
import json
import random
import statistics
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from bench.common.servers import DIRECT, BenchError, Cluster, post, run_benchmark, troupe_cluster
from bench.common.synthetic import FIRST_WORD, SMOLLM2_135M, write_adapter, write_model

SHAPE = SMOLLM2_135M
RANK = 33  # on all projections, just over 20 MB
BOUNDARY = "a-boundary-that-no-tensor-spells"


def complete(port: int, prompt_tokens: int, **fields: object) -> Any:
    prompt = random.choices(range(FIRST_WORD, SHAPE.vocab - 1), k=prompt_tokens)
    body = {"model": "policy", "prompt": prompt, "max_tokens": 1, "ignore_eos": True}
    return post(port, "/v1/completions", body | fields)


def upload_of(folder: Path) -> bytes:
    parts = [('name="name"', b"policy"), ('name="replace"', b"true")]
    parts += [(f'name="file"; filename="{file.name}"', file.read_bytes()) for file in folder.iterdir()]
    pieces = (
        f"--{BOUNDARY}\r\nContent-Disposition: form-data; {name}\r\n\r\n".encode() + value
        for name, value in parts
    )
    return b"\r\n".join([*pieces, f"--{BOUNDARY}--\r\n".encode()])


def push(port: int, upload: bytes) -> str:
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    with DIRECT.open(
        urllib.request.Request(f"http://127.0.0.1:{port}/v1/adapters", upload, headers)
    ) as reply:
        return str(json.load(reply)["fingerprint"])


def time_push(port: int, upload: bytes, streams: int) -> tuple[float, float]:
    """Seconds to the acknowledgement and to the first token, while `streams` keep asking the name."""
    over = threading.Event()

    def keep_asking() -> None:
        while not over.is_set():
            complete(port, 4, max_tokens=32)

    with ThreadPoolExecutor(max(streams, 1)) as threads:
        traffic = [threads.submit(keep_asking) for _ in range(streams)]
        try:
            time.sleep(0.5)
            began = time.monotonic()
            fingerprint = push(port, upload)
            acknowledged = time.monotonic()
            reply = complete(port, 8)
            answered = time.monotonic()
        finally:
            over.set()
        for each in traffic:
            each.result()  # a request that failed ends the benchmark
    if reply["system_fingerprint"] != fingerprint:
        raise BenchError("the old version answered after the push")
    return acknowledged - began, answered - began


def put_on_both_workers(cluster: Cluster) -> None:
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: complete(cluster.port, 400), range(4)))
    if not all(node["host_cache"]["used_bytes"] for node in cluster.nodes() if node["workers"]):
        raise BenchError("only one worker has the adapter")


def time_answers(port: int, n: int) -> float:
    began = time.monotonic()
    complete(port, 1000, n=n)
    return time.monotonic() - began


def report(name: str, values: list[float]) -> None:
    print(f"{name}: {statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", nargs=2, default=["cpu", "cpu"])
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    nodes: list[dict[str, object]] = [{"name": "head", "devices": []}]
    nodes += [
        {"name": name, "devices": [device], "pool": "512MiB", "threads": 1}
        for name, device in zip("ab", arguments.devices, strict=True)
    ]
    seeds = itertools.count()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def next_upload() -> bytes:
            write_adapter(folder / "adapter", SHAPE, next(seeds), RANK)
            return upload_of(folder / "adapter")

        write_model(folder / "model", SHAPE)
        with troupe_cluster(folder, {"model": folder / "model", "nodes": nodes}, {}) as cluster:
            push(cluster.port, first := next_upload())
            print(f"a push has {len(first) / 1e6:.1f} MB")
            put_on_both_workers(cluster)
            pushes: dict[int, list[tuple[float, float]]] = {0: [], 2: []}
            ratios = []
            for _ in range(arguments.rounds):
                for streams, times in pushes.items():
                    times.append(time_push(cluster.port, next_upload(), streams))
                before, together, after = (time_answers(cluster.port, n) for n in (1, 8, 1))
                ratios.append(2 * together / (before + after))
    for streams, times in pushes.items():
        report(f"beside {streams} streams, seconds to the acknowledgement", [each[0] for each in times])
        report(f"beside {streams} streams, seconds to the first token", [each[1] for each in times])
    report("n: 8 on 1,000 tokens, in prefills", ratios)
    return 0


if __name__ == "__main__":
    run_benchmark("bench/trainers", main)
