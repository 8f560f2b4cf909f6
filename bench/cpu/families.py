"""Measures a model with experts and one with recurrent layers, beside llama.cpp, and checks their answers."""

import argparse
import hashlib
import json
import os
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.common.report import OURS, Target, markdown_table, progress
from bench.common.servers import PRIVATE, ROOT, BenchError, run_benchmark, run_logged, troupe_cluster
from bench.common.synthetic import Shape
from bench.cpu import llama_cpp
from bench.cpu.cases import ADAPTERS, BASE, LLAMA_CPP, PREFILL, STREAM, Case, Turn
from bench.cpu.files import CACHE, Files, made
from bench.cpu.pages import with_spread
from bench.cpu.peers import choose_settings
from bench.cpu.python_peers import install_converter
from bench.cpu.results import LEAST_ROUNDS
from bench.cpu.systems import Conditions, Server, openai_client, processor_name
from bench.cpu.workload import Measurement, measure

TITLES = {"granite-moe": "Granite-3.1-1B-A400M's shape", "qwen3.5": "Qwen3.5-0.8B's shape"}
BASE_CASES = (BASE, PREFILL, STREAM)
PROMPT_WORDS = Shape(0, 0, 0, 1, 1, 49152, True, 0)  # Prompts need only a vocabulary that both models have.


@dataclass(frozen=True)
class FamilyFiles(Files):
    name: str

    @property
    def folder(self) -> Path:
        recipe = hashlib.sha256(Path(__file__).with_name("family_models.py").read_bytes()).hexdigest()[:8]
        return CACHE / "models" / f"{self.name}-{recipe}"

    @property
    def has_adapters(self) -> bool:
        return self.name == "granite-moe"

    def make(self) -> None:
        def write(folder: Path) -> None:
            count = len(ADAPTERS.adapters) if self.has_adapters else 0
            llama_cpp.install()
            run_logged(
                [*self.helper(), "make", self.name, folder, count, llama_cpp.SOURCE], CACHE / "families.log"
            )

        made(self.folder, write, slow=True)

    @staticmethod
    def helper() -> list[str]:
        return [str(install_converter()), "-m", "bench.cpu.family_models"]

    def check(self, measured: dict[Turn, Measurement]) -> None:
        questions = [[each.request.adapter, each.request.prompt, each.answer] for each in measured.values()]
        lines = subprocess.check_output(
            [*self.helper(), "check", str(self.folder)],
            input=json.dumps(questions),
            text=True,
            env=os.environ | PRIVATE,
        )
        for (system, case), line in zip(measured, lines.splitlines(), strict=True):
            worst, tolerance, on_base = json.loads(line)
            progress(
                f"{system}, {case.name}: tokens are {worst:.2f} below the best; bf16 explains {tolerance:.2f}"
            )
            if not worst <= tolerance:
                raise BenchError(f"{system} answers {case.name} wrongly")
            if case.adapter_names and on_base <= tolerance:
                raise BenchError("the check can't tell an adapter from the base model")


def start(files: FamilyFiles, conditions: Conditions, stack: ExitStack) -> dict[Turn, Server]:
    """Each is left paused, so that it takes nothing from the others."""
    servers: dict[Turn, Server] = {}
    names = ADAPTERS.adapter_names if files.has_adapters else []
    settings = {
        "model": files.model(),
        "adapters": {name: files.adapter(name) for name in names},
        "peer_timeout": "1h",
    }
    worker = {"devices": ["cpu"], "threads": conditions.threads, "pool": "2GiB", "host_cache": "256MiB"}
    cluster = stack.enter_context(
        troupe_cluster(Path(stack.enter_context(tempfile.TemporaryDirectory())), settings, worker)
    )
    ours = Server(openai_client(cluster.port, timeout=600), "", [node["pid"] for node in cluster.nodes()])
    stack.enter_context(ours.paused())
    if names:
        servers[OURS, ADAPTERS] = ours
    for case in BASE_CASES:
        best = choose_settings(LLAMA_CPP, files, files, case, conditions)
        progress(f"{LLAMA_CPP}, {case.name}: {' '.join(best)}")
        servers[OURS, case] = ours
        servers[LLAMA_CPP, case] = stack.enter_context(llama_cpp.start(files, case, best, conditions))
        stack.enter_context(servers[LLAMA_CPP, case].paused())
    return servers


def table(rounds: list[dict[Turn, float]]) -> str:
    def row(case: Case, other: Turn, name: str, bound: float) -> list[str]:
        ratios = [rates[OURS, case] / rates[other] for rates in rounds]
        verdict = Target(name, bound, median(ratios) if len(rounds) >= LEAST_ROUNDS else None).verdict
        rates = [with_spread([each[turn] for each in rounds]) for turn in ((OURS, case), other)]
        return [
            case.heading,
            rates[0],
            f"{name}: {rates[1]}",
            with_spread(ratios, 2),
            f"≥ {bound:g}",
            verdict,
        ]

    rows = [row(case, (LLAMA_CPP, case), LLAMA_CPP, 1) for case in BASE_CASES]
    if (OURS, ADAPTERS) in rounds[0]:
        rows.append(row(ADAPTERS, (OURS, BASE), "base requests", 0.8))
    return markdown_table(["Tokens a second", OURS, "Beside", "Ratio", "Target", "Result"], rows)


def main() -> int:
    parser = argparse.ArgumentParser("bench/cpu/run families", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=TITLES, default=list(TITLES), help="default: both")
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=LEAST_ROUNDS, metavar="N")
    arguments = parser.parse_args()
    logs = ROOT / "build" / "bench-results" / "logs-families"
    logs.mkdir(parents=True, exist_ok=True)
    conditions = Conditions(processor_name(), len(os.sched_getaffinity(0)), 300, logs)

    for name in arguments.shapes:
        files = FamilyFiles(PROMPT_WORDS, name)
        files.make()
        rounds: list[dict[Turn, Measurement]] = []
        with ExitStack() as stack:
            servers = start(files, conditions, stack)
            for index in range(arguments.rounds):
                rounds.append({})
                for turn in list(servers)[:: -1 if index % 2 else 1]:
                    with servers[turn].resumed():
                        rounds[-1][turn] = measure(servers[turn].generate, files.shape, turn[1], index, 1)
                    progress(
                        f"{name}, round {index + 1}: {turn[0]}, {turn[1].name}: {rounds[-1][turn].rate:.1f}"
                    )
        files.check(rounds[0])
        rates = [{turn: each.rate for turn, each in measured.items()} for measured in rounds]
        print(f"## {TITLES[name]}\n")
        print(
            f"{conditions.processor}, {conditions.threads} threads, {len(rounds)} rounds, speculation off.\n"
        )
        print(table(rates), flush=True)
    return 0


if __name__ == "__main__":
    run_benchmark("bench/cpu/run families", main)
