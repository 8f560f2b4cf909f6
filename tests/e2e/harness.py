"""Real clusters of the tiny models, driven through the `cluster` command and HTTP.

TROUPE_TEST_DEVICE=cuda:0 puts their workers on a GPU. TROUPE_CLUSTER names another `cluster` program.
"""

import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MODELS = ROOT / "tests/data/models"
ADAPTERS = ROOT / "tests/data/adapters"
PROGRAM = Path(os.environ.get("TROUPE_CLUSTER", ROOT / "build/bin/cluster"))
DEVICE = os.environ.get("TROUPE_TEST_DEVICE", "cpu")
PATIENCE = 120  # seconds: only a failure takes this long
ENVIRONMENT = {"HF_HUB_OFFLINE": "1"}

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def head(**settings):
    """A node with no worker."""
    return {"name": "head", "devices": [], **settings}


def worker(name, **settings):
    return {"name": name, "devices": [DEVICE], "pool": "32MiB", "threads": 1, **settings}


def adapters(*names, model="llama"):
    """The value of `adapters` in nodes.yaml, for some of the test adapters."""
    return {name: str(ADAPTERS / model / name) for name in names}


@functools.cache
def answers(model="llama"):
    """What transformers and PEFT answer, by adapter."""
    return json.loads((ROOT / f"tests/data/answers/{model}.json").read_text())


def run(*arguments, status=0, env=None, cwd=None):
    """Runs the `cluster` command and checks its exit status."""
    result = subprocess.run(
        [PROGRAM, *map(str, arguments)],
        env=os.environ | ENVIRONMENT | (env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert result.returncode == status, f"{result.args}\n{result.stdout}{result.stderr}"
    return result


@contextlib.contextmanager
def in_foreground(*arguments, log, cwd=None):
    """Runs `cluster up` or `serve` as a terminal would. Its first line of output tells that it serves."""
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [PROGRAM, *map(str, arguments)],
            env=os.environ | ENVIRONMENT,
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )
    with process:
        try:
            yield process
        finally:
            process.terminate()
            process.wait(PATIENCE)


def wait_for(condition, what="the condition"):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return value


# Above those that Linux gives to outgoing connections, and each of pytest's processes has its own.
_ports = itertools.cycle(range(61000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 32, 65536, 32))


def free_port():
    for port in itertools.islice(_ports, 200):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def processes_under(folder):
    """The ids of the nodes and supervisors whose state lies within `folder`."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            words = (entry / "cmdline").read_text(errors="replace").split("\0")
            if len(words) > 3 and words[1] == "internal" and Path(words[3]).is_relative_to(folder):
                found.append(int(entry.name))
    return found


def open_url(url, body=None, headers=None):
    """A GET, or with a body a POST of JSON. An error's reply is returned like any other."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json", **(headers or {})})
    try:
        return _direct.open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as reply:
        return reply


def complete(url, model, prompt, **fields):
    """The one choice of a greedy completion, with its token ids and log-probabilities."""
    body = {"model": model, "prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    with open_url(f"{url}/v1/completions", body | {"return_token_ids": True} | fields) as reply:
        text = reply.read().decode()
        assert reply.status == 200, text
    return json.loads(text)["choices"][0]


def check_answer(url, name, reference=None, model="llama", case=0):
    """Asserts that `name` answers as PEFT does with the adapter `reference`, by default its namesake."""
    expected = answers(model)[reference or name]
    sample = expected["cases"][case]
    choice = complete(url, name, sample["prompt"], max_tokens=len(sample["tokens"]))
    assert choice["token_ids"] == sample["tokens"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        sample["logprobs"], abs=expected["tolerance"]
    )


class Cluster:
    """A nodes.yaml in a folder of its own. Keyword arguments are its keys, and None leaves one out.

    By default: the tiny Llama under the name "base", a head with an HTTP front, and one worker node "a".
    `env` adds to the environment of its processes.
    """

    def __init__(self, folder, env=None, **settings):
        self.folder = folder
        self.file = folder / "nodes.yaml"
        self.state_dir = folder / ".troupe"
        self.env = env
        self.urls = []  # of the fronts, the head's first
        self.settings = {
            "model": str(MODELS / "llama"),
            "name": "base",
            "http": "127.0.0.1:0",
            "peer_timeout": "30s",  # on a busy machine, a healthy node may be silent for a while
            "nodes": [head(), worker("a")],
        }
        self.edit(**settings)

    def edit(self, **settings):
        self.settings = {key: value for key, value in (self.settings | settings).items() if value is not None}
        self.file.write_text(json.dumps(self.settings, indent=2, default=str))
        return self

    def run(self, command, *arguments, status=0):
        """Such as run("adapter add", name, source): the file goes between command and arguments."""
        return run(*command.split(), self.file, *arguments, status=status, env=self.env)

    def up(self):
        self.urls = self.run("up", "--detach").stdout.split()
        return self

    def down(self):
        self.run("down")

    @property
    def url(self):
        return self.urls[0]

    def status(self):
        return json.loads(self.run("status", "--json").stdout)

    def nodes(self):
        """The status of each node, by name: nodes()["a"]["pid"]."""
        return {node["name"]: node for node in self.status()["nodes"]}

    def workers(self):
        return [worker for node in self.status()["nodes"] for worker in node["workers"]]

    @property
    def log(self):
        """What all nodes on this machine have logged."""
        files = sorted(self.state_dir.glob("logs/[!_]*.log"))
        return "".join(file.read_text(errors="replace") for file in files)

    def processes(self):
        return processes_under(self.folder)

    def close(self):
        """Stops it, whatever a test has left, and fails if that takes more than `cluster down`."""
        try:
            self.run("down", "--grace", "0")
            assert self.processes() == []
        finally:
            while left := self.processes():
                for pid in left:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            print(self.log[-8000:])  # pytest shows it for a test that failed
