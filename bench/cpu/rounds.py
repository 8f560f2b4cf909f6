"""Starts the systems for one shape, and has them take turns."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager

from bench.common.report import OURS, progress
from bench.common.servers import BenchError
from bench.cpu import troupe
from bench.cpu.cases import LLAMA_CPP, Size, Turn
from bench.cpu.files import Files
from bench.cpu.limits import measure_ceilings
from bench.cpu.peers import PEERS, best_settings, trial_files
from bench.cpu.results import MEMORY_ROWS, Results, Round
from bench.cpu.systems import Conditions, Server
from bench.cpu.workload import Measurement, check, measure

TURN_SECONDS = 1  # A shorter case is repeated.


@contextmanager
def dropping(turn: Turn, failures: dict[Turn, str]) -> Iterator[None]:
    """A turn that fails is reported beside the other figures, and is not taken again."""
    try:
        yield
    except (BenchError, OSError) as error:
        cause = "it stalled" if isinstance(error, TimeoutError) else str(error)
        progress(f"dropped {turn[0]}, {turn[1].name}: {cause}")
        failures[turn] = cause


def take_turns(
    size: Size, servers: Mapping[Turn, Server], index: int, failures: dict[Turn, str]
) -> dict[Turn, Measurement]:
    """One round of the size's turns, on servers that are paused."""
    measured: dict[Turn, Measurement] = {}
    turns = [turn for turn in size.turns if turn in servers and turn not in failures]
    # The order alternates, so that a drift in the machine's speed favours nobody.
    for turn in turns[:: -1 if index % 2 else 1]:
        (system, case), server, start = turn, servers[turn], time.monotonic()
        with dropping(turn, failures), server.resumed():
            measured[turn] = measure(server.generate, size.shape, case, index, TURN_SECONDS)
            progress(
                f"{size.name}, round {index + 1}: {system}, {case.name}: "
                f"{measured[turn].rate:.1f} tokens a second, in {time.monotonic() - start:.0f} s"
            )
    return measured


class Contest:
    def __init__(self, size: Size, peers: Sequence[str], conditions: Conditions) -> None:
        self.size = size
        self.conditions = conditions
        self.files = Files(size.shape)
        self.results = Results(size, conditions.processor, conditions.threads, self.files.tolerance())
        self._wanted = [turn for turn in size.turns if turn[0] in (OURS, *peers)]
        self._servers: dict[Turn, Server] = {}
        self._clusters: dict[str, troupe.Troupe] = {}

    def prepare(self) -> None:
        """Installs the peers and makes the files. Nothing here is timed, so the machine may be busy."""
        for system, case in self._turns():
            with self._dropping((system, case)):
                if system != OURS:
                    PEERS[system].install()
                for files in [self.files] if system == OURS else [self.files, trial_files(self.size)]:
                    _ = files.gguf_model() if system == LLAMA_CPP else files.model()
                    for name in case.adapter_names:
                        _ = files.gguf_adapter(name) if system == LLAMA_CPP else files.adapter(name)

    def choose_settings(self, anew: bool) -> None:
        for system, case in self._turns():
            if system != OURS:
                with self._dropping((system, case)):
                    settings = best_settings(system, self.size, case, self.conditions, anew)
                    self.results.settings[system, case] = settings

    def start(self, stack: ExitStack) -> None:
        """Leaves every server loaded and paused, until the stack closes."""
        for name, cases in troupe.CLUSTERS.items():
            if (OURS, cases[0]) in self._turns():
                progress(f"starting {OURS}, {name}")
                cluster = stack.enter_context(troupe.start(name, self.size, cases, self.conditions))
                stack.enter_context(cluster.paused())
                self._clusters[name] = cluster
                self._servers |= {(OURS, case): cluster for case in cases}
        for (system, case), settings in self.results.settings.items():
            progress(f"starting {system}, {case.name}")
            with self._dropping((system, case)):
                server = stack.enter_context(PEERS[system].start(self.files, case, settings, self.conditions))
                stack.enter_context(server.paused())
                self._servers[system, case] = server
        for (system, case), server in self._servers.items():
            if not case.packing:  # the table that names the versions is of bf16
                self.results.versions[system] = server.version

    def run_round(self) -> None:
        index = len(self.results.rounds)
        before = measure_ceilings(self.size.shape, self.conditions.threads)
        measured = take_turns(self.size, self._servers, index, self.results.failures)
        ceilings = before.higher(measure_ceilings(self.size.shape, self.conditions.threads))
        if index == 0:
            progress("checking the answers")
            for turn, measurement in measured.items():
                with self._dropping(turn):
                    check(self.files, turn[1], measurement)
        rates = {turn: measured[turn].rate for turn in measured if turn not in self.results.failures}
        self.results.rounds.append(Round(ceilings, rates))
        self._read_memory()

    def _read_memory(self) -> None:
        """A worker that has left out some of its work has no peak to report."""
        self.results.memory = {
            name: cluster.memory()
            for name, cluster in self._clusters.items()
            if name in MEMORY_ROWS and all((OURS, case) in self._turns() for case in troupe.CLUSTERS[name])
        }

    def _turns(self) -> list[Turn]:
        return [turn for turn in self._wanted if turn not in self.results.failures]

    def _dropping(self, turn: Turn) -> AbstractContextManager[None]:
        return dropping(turn, self.results.failures)
