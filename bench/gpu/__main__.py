"""Measures Troupe on a GPU against its targets, and checks its answers."""

import argparse
import json
import tempfile
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench.common.report import progress
from bench.common.servers import ROOT, BenchError, run_benchmark
from bench.gpu.fit import Room, fit, measure_room
from bench.gpu.parts import PARTS, Bench, Unavailable, run_steps
from bench.gpu.results import Results
from bench.gpu.scale import FULL, TINY

SKIPPED = 77


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/gpu/run", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--device", default="cuda:0", help="cuda:N, or with --tiny also cpu")
    add("--tiny", action="store_true", help="try every part at toy sizes; the figures mean nothing")
    add("--scratch", type=Path, default=tempfile.gettempdir(), help="where the store may take 30 GB")
    add("--peer-python", default="python3", help="an interpreter that has PyTorch and Triton")
    add("--interpret-peers", action="store_true", help="with --tiny, run the peers' kernels on the CPU")
    add("--out", type=Path, default=ROOT / "build" / "bench-results", help="for gpu.md and gpu.json")
    add("--add", action="store_true", help="add to the results that are there, at their sizes")
    arguments = parser.parse_args()
    if arguments.device == "cpu" and not arguments.tiny:
        parser.error("--device cpu needs --tiny; bench/cpu/run measures a CPU")
    if arguments.interpret_peers and not arguments.tiny:
        parser.error("--interpret-peers needs --tiny")
    return arguments


def begin_report(arguments: argparse.Namespace) -> dict[str, Any]:
    """The content of gpu.json, which also gets a key for each part."""
    settings = {"tiny": arguments.tiny, "device": arguments.device}
    if arguments.add and (earlier := arguments.out / "gpu.json").exists():
        report: dict[str, Any] = json.loads(earlier.read_text())
        if report.get("settings") != settings:
            raise BenchError(f"cannot add to {earlier}, which was made with another --tiny or --device")
        return report
    (ceilings,) = run_steps("ceilings", TINY if arguments.tiny else FULL, arguments.device, Path())
    room = asdict(measure_room(ceilings["free_bytes"], arguments.scratch))
    return {
        "settings": settings,
        "room": room,
        "ceilings": ceilings,
        "failures": {},
        "skips": {},
        "seconds": {},
    }


def save(report: dict[str, Any], results: Results, out: Path) -> None:
    report |= {"scale": asdict(results.scale), "targets": [asdict(target) for target in results.targets()]}
    for name, text in {"gpu.json": json.dumps(report, indent=2), "gpu.md": results.markdown()}.items():
        (out / f"{name}.new").write_text(text)
        (out / f"{name}.new").replace(out / name)


def measure(name: str, bench: Bench, report: dict[str, Any], arguments: argparse.Namespace) -> None:
    results, began = Results(bench.scale, report), time.monotonic()
    for earlier in (report, report["failures"], report["skips"]):
        earlier.pop(name, None)
    try:
        with (
            tempfile.TemporaryDirectory(prefix="troupe-bench-", dir=arguments.scratch.resolve()) as folder,
            closing(bench.measure(name, Path(folder))) as figures,
        ):
            for report[name] in figures:
                save(report, results, arguments.out)
        if name in results.wrong_answers():
            raise BenchError("its answers are wrong")
    except Unavailable as reason:
        report["skips"][name] = str(reason)
    except (BenchError, OSError) as error:
        progress(f"{name} failed: {error}")
        report["failures"][name] = str(error)
    report["seconds"][name] = round(time.monotonic() - began, 1)
    save(report, results, arguments.out)


def main() -> int:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    report = begin_report(arguments)
    scale = fit(TINY if arguments.tiny else FULL, Room(**report["room"]))
    peer_device = "cpu" if arguments.interpret_peers else arguments.device
    bench = Bench(scale, arguments.device, peer_device, arguments.peer_python)
    for name in arguments.parts:
        progress(f"measuring {name}")
        measure(name, bench, report, arguments)

    print(Results(scale, report).markdown())
    skipped = [name for name in arguments.parts if name in report["skips"]]
    failed = [name for name in arguments.parts if name in report["failures"]]
    for name in skipped:
        print(f"SKIPPED {name}: {report['skips'][name]}")
    for name in failed:
        print(f"FAILED {name}: {report['failures'][name]}")
    return 1 if failed else SKIPPED if len(skipped) == len(arguments.parts) else 0


if __name__ == "__main__":
    run_benchmark("bench/gpu/run", main)
