"""Measures each format of weights beside bf16 and llama.cpp's Q4_0, and checks its answers."""

import argparse
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bench.common.report import OURS, progress
from bench.common.servers import ROOT, run_benchmark
from bench.cpu import llama_cpp, troupe
from bench.cpu.cases import LARGE, TOY, Size, Turn
from bench.cpu.files import Files
from bench.cpu.format_results import CASES, FORMATS, FormatResults, turns_of
from bench.cpu.peers import best_settings, trial_files
from bench.cpu.results import LEAST_ROUNDS
from bench.cpu.rounds import dropping, take_turns
from bench.cpu.systems import Conditions, Server, processor_name
from bench.cpu.workload import Measurement, check

# SmolLM2's rows don't divide into groups of 128.
SIZES = {size.name: size for size in (LARGE, TOY)}
# Seven clusters are in memory at once, so each has little more than its adapters and one batch need.
WORKER = {"pool": "512MiB", "host_cache": "48MiB"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/cpu/run formats", description=__doc__)
    add = parser.add_argument
    add(
        "--shapes",
        nargs="+",
        choices=SIZES,
        default=[LARGE.name],
        help="default: 1b; toy tries the benchmark",
    )
    add("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="default: all; q4_0 is llama.cpp's")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: both")
    add("--rounds", type=int, default=LEAST_ROUNDS, help="default: %(default)s, the least for a verdict")
    add("--no-check", dest="check", action="store_false", help="leave the answers unchecked; no verdicts")
    add(
        "--only",
        choices=["prepare", "trial"],
        help="only build llama.cpp and make the models; or also try its settings anew",
    )
    add("--out", type=Path, default=ROOT / "build" / "bench-results", help="for the results and the logs")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be positive")
    if not turns_of(arguments.cases, arguments.formats):
        parser.error("q4_0 runs only one stream")
    return arguments


def prepare(results: FormatResults) -> None:
    """Nothing here is timed, so the machine may be busy."""
    files = Files(results.size.shape)
    for system, case in results.size.turns:
        with dropping((system, case), results.failures):
            files.tolerance(case.packing)
            for name in case.adapter_names:
                files.adapter(name)
            if system == OURS:
                files.model(case.packing)
            else:
                files.gguf_model(case.packing)
                trial_files(results.size).gguf_model(case.packing)
                llama_cpp.install()


def choose_settings(results: FormatResults, conditions: Conditions, anew: bool) -> None:
    for system, case in results.size.turns:
        if system != OURS and (system, case) not in results.failures:
            with dropping((system, case), results.failures):
                results.settings[system, case] = best_settings(system, results.size, case, conditions, anew)


def start(results: FormatResults, conditions: Conditions, stack: ExitStack) -> dict[Turn, Server]:
    """One server for each format, left paused until the stack closes."""
    size, failures = results.size, results.failures
    by_packing: dict[str | None, list[Turn]] = {}
    for turn in size.turns:
        if turn not in failures:
            by_packing.setdefault(turn[1].packing, []).append(turn)

    servers: dict[Turn, Server] = {}
    for packing, turns in by_packing.items():
        (system, case), name = turns[0], packing or "bf16"
        progress(f"starting {system}, {name}")
        with dropping(turns[0], failures):
            server: Server
            if system == OURS:
                server = stack.enter_context(
                    troupe.start(name, size, [each for _, each in turns], conditions)
                )
            else:
                settings = results.settings[system, case]
                server = stack.enter_context(llama_cpp.start(Files(size.shape), case, settings, conditions))
            stack.enter_context(server.paused())
            servers |= dict.fromkeys(turns, server)
        if turns[0] in failures:
            failures |= dict.fromkeys(turns, failures[turns[0]])
    results.versions = {turn: server.version for turn, server in servers.items()}
    return servers


def check_answers(results: FormatResults, measured: dict[Turn, Measurement]) -> None:
    progress("checking the answers")
    # All formats have the same adapter, so one of them shows that the check can tell it from the base.
    first = next((turn for turn in measured if turn[1].adapter_names), None)
    for turn, measurement in measured.items():
        with dropping(turn, results.failures):
            check(Files(results.size.shape), turn[1], measurement, on_base=turn == first)


def run(size: Size, arguments: argparse.Namespace) -> bool:
    """Returns whether its figures for Troupe can be believed. A missed target is such a figure too."""
    size = replace(size, turns=turns_of(arguments.cases, arguments.formats), worker=WORKER)
    logs, page = arguments.out / f"logs-formats-{size.name}", arguments.out / f"formats-{size.name}.md"
    logs.mkdir(parents=True, exist_ok=True)
    conditions = Conditions(processor_name(), len(os.sched_getaffinity(0)), 120, logs)
    results = FormatResults(size, conditions.processor, conditions.threads, arguments.check)
    prepare(results)
    if arguments.only != "prepare":
        choose_settings(results, conditions, anew=arguments.only == "trial")
    if arguments.only:
        return not results.failures

    with ExitStack() as stack:
        servers = start(results, conditions, stack)
        for index in range(arguments.rounds):
            measured = take_turns(size, servers, index, results.failures)
            if index == 0 and arguments.check:
                check_answers(results, measured)
            results.rounds.append({t: each.rate for t, each in measured.items() if t not in results.failures})
            page.write_text(results.markdown())
            page.with_suffix(".json").write_text(results.as_json())
    print(f"## {size.title}\n\n{results.markdown()}", flush=True)
    return all(system != OURS for system, _ in results.failures)


def main() -> int:
    arguments = parse_arguments()
    believed = [run(SIZES[name], arguments) for name in arguments.shapes]
    return 0 if all(believed) else 1


if __name__ == "__main__":
    run_benchmark("bench/cpu/run formats", main)
