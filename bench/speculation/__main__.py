"""Measures SmolLM2's rate with speculation against that without, and fails if any answer differs."""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import snapshot_download

from bench.common.report import progress
from bench.common.servers import BenchError, run_benchmark, troupe_cluster
from bench.cpu.results import LEAST_ROUNDS
from bench.cpu.systems import Server, openai_client, processor_name
from bench.speculation.cases import Case, cases_of, write_adapters
from bench.speculation.prompts import SETS, TUNING
from bench.speculation.results import Outcome, markdown
from bench.speculation.turns import Turn, take_turn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Contender(Server):
    port: int

    def take_turn(self, case: Case) -> Turn:
        with self.resumed():
            return take_turn(self.port, case)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench/speculation/run", description=__doc__)
    add, cases = parser.add_argument, list(cases_of(TUNING))
    add("--cases", nargs="+", choices=cases, default=cases, help="default: all")
    add("--rounds", type=int, default=LEAST_ROUNDS, help="default: %(default)s, which a verdict needs")
    add("--prompts", choices=SETS, default="held-out", help="default: %(default)s; never tune on those")
    add("--device", default="cpu", help="cpu or cuda:N")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="default: one for each core")
    add("--answers", action="store_true", help="also print the answers")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be positive")
    return arguments


@contextmanager
def start(speculation: str, model: Path, arguments: argparse.Namespace) -> Iterator[Contender]:
    """It is left stopped, so that it takes nothing from the other."""
    worker = {"devices": [arguments.device], "threads": arguments.threads, "pool": "512MiB"}
    with tempfile.TemporaryDirectory(prefix="troupe-bench-") as temporary:
        folder = Path(temporary)
        settings = {
            "model": model,
            "adapters": write_adapters(folder),
            "speculation": speculation,
            "peer_timeout": "1h",
        }
        with troupe_cluster(folder, settings, worker) as cluster:
            pids = [node["pid"] for node in cluster.nodes()]
            contender = Contender(openai_client(cluster.port, timeout=600), speculation, pids, cluster.port)
            with contender.paused():
                yield contender


def prepare(case: Case, off: Contender, auto: Contender) -> Case:
    """Both clusters load the case's adapters and compile its schema before anything is timed."""
    for contender in (off, auto):
        contender.take_turn(
            replace(case, requests=[each.with_fields(max_tokens=4) for each in case.requests])
        )
    if not case.predicted:
        return case
    requests = [
        request.with_fields(prediction={"type": "content", "content": answer.text})
        for request, answer in zip(case.requests, off.take_turn(case).answers, strict=True)
    ]
    return replace(case, requests=requests)


def main() -> int:
    arguments = parse_arguments()
    cases = [case for name, case in cases_of(SETS[arguments.prompts]).items() if name in arguments.cases]
    model = Path(
        snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    )
    with start("off", model, arguments) as off, start("auto", model, arguments) as auto:
        outcomes = [Outcome(prepare(case, off, auto)) for case in cases]
        for index in range(arguments.rounds):
            for outcome in outcomes:
                for contender, turns in [(off, outcome.off), (auto, outcome.auto)][:: -1 if index % 2 else 1]:
                    turns.append(contender.take_turn(outcome.case))
                progress(f"round {index + 1}: {outcome.case.title}: {outcome.ratio().rounds[-1]:.2f}")

    where = (
        f"{processor_name()}, {arguments.threads} threads" if arguments.device == "cpu" else arguments.device
    )
    print(f"{MODEL} on {where}; {arguments.rounds} rounds of the {arguments.prompts} prompts.\n")
    print(markdown(outcomes), flush=True)
    if arguments.answers:
        for outcome in outcomes:
            print(outcome.case.title, *(repr(each.text) for each in outcome.off[0].answers), sep="\n  ")
    if differences := [line for outcome in outcomes for line in outcome.differences()]:
        raise BenchError("\n".join(["speculation changed answers:", *differences]))
    print("Every answer was the same with and without speculation.")
    return 0


if __name__ == "__main__":
    run_benchmark("bench/speculation/run", main)
