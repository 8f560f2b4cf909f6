"""Starts servers on loopback, talks to them and stops them."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CLUSTER = Path(os.environ.get("TROUPE_CLUSTER", ROOT / "build" / "bin" / "cluster"))
# Peers must not report usage, ask the hub for anything or listen beyond this machine.
PRIVATE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class BenchError(Exception):
    """A system could not be installed, started or measured."""


def run_benchmark(name: str, main: Callable[[], int]) -> None:
    # Dying at once would leave a detached cluster behind, with its device's memory.
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except BenchError as failure:
        sys.exit(f"{name}: {failure}")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def post(port: int, path: str, body: Mapping[str, object], timeout: float = 600) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", json.dumps(body).encode(), headers)
    try:
        with DIRECT.open(request, timeout=timeout) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise BenchError(f"{path} answered {error.code}: {error.read().decode(errors='replace')}") from error


def run_logged(command: Sequence[object], log: Path) -> None:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("a") as output:
        if subprocess.run([str(word) for word in command], stdout=output, stderr=output).returncode != 0:
            last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-5:])
            raise BenchError(f"{Path(str(command[0])).name} failed; {log} ends with:\n{last_lines}")


@contextmanager
def serving(
    command: Sequence[object],
    port: int,
    log: Path,
    env: Mapping[str, str] | None = None,
    timeout: float = 600,
) -> Iterator[int]:
    """Runs a server for a block, which begins once /health answers and is given its process group."""
    with log.open("w") as output:
        process = subprocess.Popen(
            [str(word) for word in command],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, **PRIVATE, **(env or {})},
            process_group=0,
        )
    try:
        deadline = time.monotonic() + timeout
        while not is_healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchError(f"the server did not start; see {log}")
            time.sleep(0.05)
        yield process.pid
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_healthy(port: int) -> bool:
    with suppress(OSError), DIRECT.open(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


@dataclass(frozen=True)
class Cluster:
    port: int
    file: Path

    def nodes(self) -> Any:
        """Their entries in `cluster status`."""
        return json.loads(subprocess.check_output([CLUSTER, "status", self.file, "--json"]))["nodes"]

    def worker_node(self) -> Any:
        return next(node for node in self.nodes() if node["workers"])

    def worker_plan(self) -> Any:
        """The worker's entry in `cluster plan`."""
        return json.loads(subprocess.check_output([CLUSTER, "plan", self.file, "--json"]))["devices"][0]


@contextmanager
def troupe_cluster(
    folder: Path, settings: Mapping[str, object], worker: Mapping[str, object]
) -> Iterator[Cluster]:
    """A head and one worker node, with their state in `folder`. The base model's name is "base".

    Speculation is off unless `settings` say otherwise: random weights repeat themselves, which would
    flatter any rate.
    """
    cluster = Cluster(free_port(), folder / "nodes.yaml")
    nodes = [
        {"name": "head", "host": "127.0.0.1", "devices": []},
        {"name": "worker", "host": "127.0.0.1", **worker},
    ]
    content = {
        "name": "base",
        "http": f"127.0.0.1:{cluster.port}",
        "state_dir": "state",
        "speculation": "off",
        "nodes": nodes,
        **settings,
    }
    folder.mkdir(parents=True, exist_ok=True)
    cluster.file.write_text(json.dumps(content, default=str, indent=2))  # JSON is YAML
    try:
        run_logged([CLUSTER, "up", cluster.file, "--detach"], folder / "cluster.log")
        yield cluster
    finally:
        run_logged([CLUSTER, "down", cluster.file], folder / "cluster.log")
