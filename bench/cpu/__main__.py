"""Measures Troupe and its peers on this machine's CPU, and checks their answers."""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

from bench.common.report import OURS
from bench.common.servers import ROOT, run_benchmark
from bench.cpu import pages
from bench.cpu.cases import LARGE, PEERS, SIZES, SMALL, TOY, Size
from bench.cpu.results import LEAST_ROUNDS
from bench.cpu.rounds import Contest
from bench.cpu.systems import Conditions, processor_name


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser("bench/cpu/run", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SIZES, default=[SMALL.name, LARGE.name], help="default: 135m and 1b")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all; none if left empty")
    add(
        "--threads",
        type=int,
        choices=range(1, cores + 1),
        default=cores,
        metavar="N",
        help="default: all cores",
    )
    add("--rounds", type=int, default=LEAST_ROUNDS, help="default: %(default)s, the least for a verdict")
    add("--patience", type=float, default=120, help="seconds for a peer to start or answer; default: 120")
    add(
        "--only",
        choices=["prepare", "trial"],
        help="only install the peers and make the models; or also try the peers' settings anew",
    )
    add("--out", type=Path, default=ROOT / "build" / "bench-results", help="for the results and the logs")
    add("--docs", action="store_true", help="also put the results in docs/performance.md")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.patience <= 0:
        parser.error("--rounds and --patience must be positive")
    if arguments.docs and (arguments.only or TOY.name in arguments.shapes):
        parser.error("--docs needs the rounds of a real shape")
    return arguments


def run(size: Size, arguments: argparse.Namespace) -> bool:
    """Returns whether its figures for Troupe can be believed. A missed target is such a figure too."""
    logs = arguments.out / f"logs-{size.name}"
    logs.mkdir(parents=True, exist_ok=True)
    contest = Contest(
        size, arguments.peers, Conditions(processor_name(), arguments.threads, arguments.patience, logs)
    )
    results = contest.results
    contest.prepare()
    if arguments.only != "prepare":
        contest.choose_settings(anew=arguments.only == "trial")
    if arguments.only:
        return not results.failures

    with ExitStack() as stack:
        contest.start(stack)
        for _ in range(arguments.rounds):
            contest.run_round()
            pages.write(results, arguments.out)
            if arguments.docs:
                pages.write_docs(results, ROOT / "docs")
    print(
        f"## {size.title}\n\n{pages.markdown(results, str(arguments.out / f'cpu-{size.name}.svg'))}",
        flush=True,
    )
    return results.ceilings_hold and all(system != OURS for system, _ in results.failures)


def main() -> int:
    arguments = parse_arguments()
    # Every system inherits the same cores.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.threads])
    believed = [run(SIZES[name], arguments) for name in arguments.shapes]
    return 0 if all(believed) else 1


if __name__ == "__main__":
    run_benchmark("bench/cpu/run", main)
