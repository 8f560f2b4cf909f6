"""What all measured systems have in common."""

import os
import platform
import re
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bench.common.servers import post
from bench.cpu.workload import Answer, Generate, Request, concurrently


@dataclass(frozen=True)
class Conditions:
    processor: str
    threads: int
    patience: float  # seconds that a peer may take to start, or to answer
    logs: Path


@dataclass(frozen=True)
class Server:
    generate: Generate
    version: str
    pids: Sequence[int]  # as kill(2) takes them: a negative one is a process group

    def paused(self) -> AbstractContextManager[None]:
        """Stops its processes, since some servers poll while they are idle."""
        return self._between(signal.SIGSTOP, signal.SIGCONT)

    def resumed(self) -> AbstractContextManager[None]:
        return self._between(signal.SIGCONT, signal.SIGSTOP)

    @contextmanager
    def _between(self, first: signal.Signals, last: signal.Signals) -> Iterator[None]:
        try:
            self._signal(first)
            yield
        finally:
            self._signal(last)

    def _signal(self, number: signal.Signals) -> None:
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def processor_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "model name" not in fields or "flags" not in fields:
        return platform.machine()
    vectors = [
        flag for flag in ("avx2", "avx512f", "avx512_bf16", "amx_bf16") if flag in fields["flags"].split()
    ]
    details = [f"family {fields['cpu family']}", f"model {fields['model']}", *vectors]
    return f"{fields['model name']} ({', '.join(details)})"


def openai_client(port: int, timeout: float) -> Generate:
    def complete(request: Request) -> Answer:
        body = {
            "model": request.adapter or "base",
            "prompt": request.prompt,
            "max_tokens": request.new_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        return tuple(post(port, "/v1/completions", body, timeout)["choices"][0]["token_ids"])

    return concurrently(complete)
