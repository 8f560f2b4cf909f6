"""Every check, in the order of its worth to someone who has a GPU for only a few minutes."""

import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from .runner import Check

ROOT = Path(__file__).resolve().parents[2]
TEST_STAGES = ("kernels", "peft", "cluster", "shards", "sanitizer")
STAGES = (*TEST_STAGES, "speed")
EMULATOR_SLOWNESS = 10


def lacking(module: str) -> str:
    return "" if find_spec(module) else f"{sys.executable} has no {module}"


@dataclass(frozen=True)
class Commands:
    """How each kind of check is run, on a GPU or on the emulator."""

    out: Path
    emulator: bool
    peer_python: str

    @property
    def programs(self) -> Path:
        return ROOT / "build" / ("emulated/bin" if self.emulator else "bin")

    def _check(
        self, name: str, about: str, limit: int, command: list[str], lacks: str = "", **env: str
    ) -> Check:
        env |= {
            "TROUPE_SOURCE_DIR": str(ROOT),
            "TROUPE_TEST_DEVICE": "cuda:0",
            "TROUPE_CLUSTER": str(self.programs / "cluster"),
            "PYTHONUNBUFFERED": "1",
        }
        return Check(name, about, command, limit * (EMULATOR_SLOWNESS if self.emulator else 1), env, lacks)

    def program(self, name: str, about: str, limit: int, program: str, *words: str) -> Check:
        libraries = f"{ROOT / 'build' / 'lib'}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        return self._check(
            name, about, limit, [str(self.programs / program), *words], LD_LIBRARY_PATH=libraries
        )

    def catch(self, name: str, about: str, limit: int, program: str, tests: str) -> Check:
        """Catch2 would pass a choice of tests that matches none."""
        return self.program(name, about, limit, program, tests, "--warn", "NoTests", "--durations", "yes")

    def pytest(self, name: str, about: str, limit: int, files: str, tests: str, **env: str) -> Check:
        paths = [str(ROOT / "tests" / "e2e" / f"test_{file}.py") for file in files.split()]
        command = [sys.executable, "-m", "pytest", "-v", "-ra", "-p", "no:cacheprovider", *paths, "-k", tests]
        return self._check(
            name, about, limit, command, lacking("pytest"), PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **env
        )

    def shards(self, name: str, about: str, limit: int, tests: str) -> Check:
        return self.pytest(
            name, about, limit, "shards", tests, TROUPE_CUDA_SHARED_GPU="1", NCCL_SOCKET_IFNAME="lo"
        )

    def speed(self, part: str, about: str, limit: int) -> Check:
        command = [sys.executable, "-m", "bench.gpu", "--parts", part, "--add", "--out", str(self.out)]
        command += ["--peer-python", self.peer_python, *(["--tiny", "--interpret-peers"] * self.emulator)]
        return self._check(part, about, limit, command, lacking("numpy"))

    def sanitized(self, check: Check, tool: str) -> Check:
        # Every status is checked by our own code, and the libraries' probing would only be noise.
        command = ["compute-sanitizer", "--tool", tool, "--target-processes", "all"]
        command += ["--report-api-errors", "no", "--error-exitcode", "1"]
        if tool != "memcheck":  # the libraries' kernels synchronise in ways that the other tools misread
            command += ["--kernel-name", "kns=_ZN6troupe"]
        lacks = check.lacks or ("" if shutil.which(command[0]) else "compute-sanitizer is not on the PATH")
        return replace(
            check,
            name=f"{tool}-{check.name}",
            about=f"`{check.name}` under compute-sanitizer's {tool}",
            command=[*command, *check.command],
            limit=240,
            lacks="compute-sanitizer needs a GPU" if self.emulator else lacks,
        )


def gate(run: Commands) -> Check:
    return replace(run.catch("device", "The back end starts", 60, "test_cuda_gpu", "[device]"), is_gate=True)


def all_checks(run: Commands) -> Iterator[tuple[str, Check]]:
    """Each with its stage. Where tests are split, one check takes all that the others leave."""
    answers = run.catch(
        "answers", "Many adapters in one batch equal PEFT, for every model", 120, "test_peft", "every model*"
    )
    served = run.pytest("served", "The same through a cluster, over HTTP", 90, "answers", "four_ranks")
    yield "peft", answers
    yield "cluster", served

    yield "speed", run.speed("bf16", "Decoding, sampling, prefill and misses, checked on the CPU", 180)
    yield "speed", run.speed("vllm", "The time that vLLM's LoRA kernels add", 90)
    yield "speed", run.speed("sglang", "The time that SGLang's triton_v2 adds", 90)

    conformance = run.catch(
        "conformance", "The kernels against a scalar oracle", 180, "test_cuda_gpu", "[conformance]"
    )
    backend = run.catch(
        "backend",
        "Checksums, graphs against direct launches, pinned memory",
        30,
        "test_cuda_gpu",
        "~[conformance]~[device]~[nccl]~[follower]",
    )
    yield "kernels", conformance
    yield "kernels", backend
    # Those tagged [shards] keep a group in one process, which NCCL refuses on one GPU.
    yield (
        "peft",
        run.catch(
            "more-answers", "The other comparisons with PEFT", 90, "test_peft", "~[shards]~every model*"
        ),
    )
    yield "cluster", run.program("doctor", "`cluster doctor`", 30, "cluster", "doctor")
    yield "shards", run.catch("nccl", "NCCL within one process", 60, "test_cuda_gpu", "[nccl]")

    yield (
        "cluster",
        run.pytest(
            "faults", "Streams outlive a killed or frozen worker", 120, "failover", "killed_or_frozen"
        ),
    )
    yield (
        "shards",
        run.shards("shard-faults", "Groups outlive their shards' faults", 240, "not shards_equal_peft"),
    )
    llama = "shards_equal_peft and llama-"
    yield "shards", run.shards("shard-answers", "Llama on 2 and 4 shards equals PEFT", 90, llama)
    yield (
        "cluster",
        run.pytest(
            "transfers",
            "Adapters pass through a small pool, and land in it directly",
            120,
            "answers direct_transfers",
            "not four_ranks",
        ),
    )

    for name in ("int4", "nf4", "fp8", "int8", "nvfp4", "mxfp4"):
        yield "speed", run.speed(name, f"Decoding in {name.upper()}", 90)
    yield "sanitizer", run.sanitized(conformance, "memcheck")
    yield "speed", run.speed("http", "Thousands of adapters over HTTP, and the device's idle time", 420)
    yield "speed", run.speed("large", "Llama-3-70B's shape in NF4, and the memory plan", 240)
    for tool in ("racecheck", "synccheck"):
        yield "sanitizer", run.sanitized(conformance, tool)
    for check in (backend, answers, served):
        yield "sanitizer", run.sanitized(check, "memcheck")
    others = "shards_equal_peft and not llama-"
    yield "shards", run.shards("shard-families", "The other families on 2 and 4 shards", 900, others)
