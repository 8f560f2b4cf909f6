"""Troupe's peers, and the trial that chooses their settings."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from bench.common.report import progress
from bench.common.servers import BenchError
from bench.cpu import llama_cpp, python_peers
from bench.cpu.cases import LLAMA_CPP, PEFT, VLLM, Case, Size
from bench.cpu.files import Files
from bench.cpu.systems import Conditions, Server
from bench.cpu.workload import measure

TRIAL_SECONDS = 0.5


@dataclass(frozen=True)
class Peer:
    install: Callable[[], object]
    # Given a case and the threads, the alternatives for each setting. A trial begins with the first.
    choices: Callable[[Case, int], list[list[str]]]
    start: Callable[[Files, Case, Sequence[str], Conditions], AbstractContextManager[Server]]


PEERS = {
    LLAMA_CPP: Peer(llama_cpp.install, llama_cpp.choices, llama_cpp.start),
    PEFT: Peer(python_peers.install_peft, lambda *_: [["bfloat16", "float32"]], python_peers.start_peft),
    VLLM: Peer(python_peers.install_vllm, lambda *_: [["--enforce-eager"]], python_peers.start_vllm),
}


def trial_files(size: Size) -> Files:
    """A few of the model's layers, with a head that is smaller in proportion."""
    vocab = size.shape.vocab * size.trial_layers // size.shape.layers // 64 * 64
    return Files(replace(size.shape, layers=size.trial_layers, vocab=vocab))


def run_trial(name: str, files: Files, case: Case, conditions: Conditions) -> list[str]:
    """Varies one setting at a time, and keeps the fastest alternative."""
    peer = PEERS[name]
    if name == LLAMA_CPP and case.adapter_names:
        # It runs one adapter at a time, so a few of them show the rate of all.
        case = replace(case, adapters=case.adapters[:4])
    rates: dict[tuple[str, ...], float] = {}

    def rate(settings: list[str]) -> float:
        if (key := tuple(settings)) not in rates:
            try:
                with peer.start(files, case, settings, conditions) as server:
                    rates[key] = measure(server.generate, files.shape, case, 0, TRIAL_SECONDS).rate
            except (BenchError, OSError) as error:
                progress(f"  {error!r}")
                rates[key] = 0
            progress(f"trial of {name}, {case.name}: {rates[key]:.0f} with {' '.join(settings)}")
        return rates[key]

    choices = peer.choices(case, conditions.threads)
    best = [alternatives[0] for alternatives in choices]
    for i, alternatives in enumerate(choices):
        if len(alternatives) > 1:
            best = max(([*best[:i], each, *best[i + 1 :]] for each in alternatives), key=rate)
    if rates and not any(rates.values()):
        raise BenchError("it answered with none of its settings")
    return [setting for setting in best if setting]


def best_settings(name: str, size: Size, case: Case, conditions: Conditions, anew: bool = False) -> list[str]:
    return choose_settings(name, Files(size.shape), trial_files(size), case, conditions, anew)


def choose_settings(
    name: str, files: Files, tried_on: Files, case: Case, conditions: Conditions, anew: bool = False
) -> list[str]:
    """A trial's outcome is kept for as long as the processor, the threads and the choices stay the same."""
    path = files.folder / f"settings-{name}-{case.name}.json"
    key = [conditions.processor, conditions.threads, PEERS[name].choices(case, conditions.threads)]
    if anew or not path.exists() or json.loads(path.read_text())["key"] != key:
        path.write_text(json.dumps({"key": key, "settings": run_trial(name, tried_on, case, conditions)}))
    return list(json.loads(path.read_text())["settings"])
