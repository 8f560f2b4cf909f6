"""Measures Troupe and its peers on this machine's CPU, and checks their answers."""

import argparse
import json
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.common.report import OURS, progress
from bench.common.servers import CLUSTER, ROOT, BenchError, run_benchmark, troupe_cluster
from bench.cpu.peers import PEERS, openai_client
from bench.cpu.results import Results
from bench.cpu.workload import DECODING, DORA, OWN_HEADS, PACKINGS, PLAIN, Generate, Workload


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("bench/cpu/run", description=__doc__)
    add = parser.add_argument
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="default: all; none if left empty")
    add(
        "--threads",
        type=int,
        choices=range(1, cores + 1),
        default=cores,
        metavar="N",
        help="default: all cores",
    )
    add("--seconds", type=float, default=8, help="how long to repeat each batch; default: 8")
    add("--out", type=Path, default=ROOT / "build" / "bench-results", help="for the results and the logs")
    add("--docs", action="store_true", help="also put the results in docs/performance.md")
    return parser.parse_args()


def processor_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in fields or "flags" not in fields:
        return platform.machine()
    vectors = [
        flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in fields["flags"].split()
    ]
    details = [f"family {fields['cpu family']}", f"model {fields['model']}", *vectors]
    return f"{fields['model name']} ({', '.join(details)})"


def peak_memory(pid: int) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def record(
    results: Results, workload: Workload, system: str, generate: Generate, kinds: Iterable[str]
) -> None:
    for kind in kinds:
        rates = [round(rate, 1) for rate in workload.measure(generate, kind)]
        results.rates.setdefault(system, {})[kind] = rates
        progress(f"{system}, {kind}: {rates} tokens a second")


@contextmanager
def optional(results: Results, name: str) -> Iterator[None]:
    """A part whose failure is reported beside the other figures."""
    try:
        yield
    except (BenchError, OSError) as error:
        progress(f"{name} failed: {error}")
        results.failures[name] = str(error)


def measure_troupe(results: Results, workload: Workload) -> None:
    adapters = {name: workload.adapter(name) for name in PLAIN + DORA + OWN_HEADS}
    # The pool is small enough for the run to touch all of it.
    worker = {"devices": ["cpu"], "pool": "480MiB", "host_cache": "96MiB"}
    with troupe_cluster(
        workload.folder / "troupe", {"model": workload.model, "adapters": adapters}, worker
    ) as cluster:
        results.versions[OURS] = "this checkout, bf16"
        record(results, workload, OURS, openai_client(cluster.port), ["base", "adapters", DECODING])
        node = cluster.worker_node()
        results.memory = {
            "peak": peak_memory(node["pid"]),
            "weights": node["workers"][0]["weight_bytes"],
            "pool": node["workers"][0]["pool"]["total_bytes"],
        }
        record(results, workload, OURS, openai_client(cluster.port), ["dora", "own_heads"])
        results.memory["later_peak"] = peak_memory(node["pid"])
    for packing in PACKINGS:
        settings = {"model": workload.model, "quantization": packing}
        with (
            optional(results, f"{OURS} in {packing}"),
            troupe_cluster(workload.folder / packing, settings, worker) as cluster,
        ):
            record(results, workload, OURS, openai_client(cluster.port), [packing])


def save(results: Results, arguments: argparse.Namespace) -> None:
    """Called after each system, so that an interrupted run keeps its figures."""
    results.write(arguments.out)
    if arguments.docs:
        results.write_docs(ROOT / "docs")


def main() -> int:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    # Every system inherits the same cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    ceilings = json.loads(
        subprocess.check_output([CLUSTER.with_name("cpu_ceilings"), str(arguments.threads)])
    )

    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as folder:
        progress("making the model and its adapters")
        workload = Workload(Path(folder), arguments.threads, arguments.seconds)
        results = Results(processor_name(), arguments.threads, ceilings, workload.tolerance)
        measure_troupe(results, workload)
        save(results, arguments)
        for name in arguments.peers:
            with optional(results, name), PEERS[name].start(workload, arguments.out) as peer:
                results.versions[name] = peer.version
                record(results, workload, name, peer.generate, PEERS[name].kinds)
            save(results, arguments)

    print(results.markdown(str(arguments.out / "cpu.svg")))
    return 0


if __name__ == "__main__":
    run_benchmark("bench/cpu/run", main)
