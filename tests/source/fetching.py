"""Runs fetch_source with a home folder and an environment of its own."""

import contextlib
import subprocess
from pathlib import Path

PROGRAM = Path(__file__).parents[2] / "build" / "bin" / "fetch_source"
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": bytes(range(256)) * 1000}


class Fetcher:
    def __init__(self, home, **environment):
        self.home = home
        self.environment = {"HOME": str(home), **environment}

    def start(self, *words, **environment):
        return subprocess.Popen(
            [PROGRAM, *words],
            env=self.environment | environment,
            cwd=self.home,
            text=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def run(self, status, *words, **environment):
        process = self.start(*words, **environment)
        output, self.progress = process.communicate(timeout=120)
        assert process.returncode == status, output + self.progress
        return output

    @contextlib.contextmanager
    def bucket(self, address, **environment):
        """Yields call(verb, name, file), which one process answers."""
        with self.start("bucket", address, **environment) as process:

            def call(verb, name="", file=""):
                print(f'{verb} "{name}" "{file}"', file=process.stdin, flush=True)
                return process.stdout.readline().rstrip("\n")

            yield call

    def folder(self, *words, **environment):
        return Path(self.run(0, *words, **environment))

    def files(self, *words, **environment):
        return {path.name: path.read_bytes() for path in self.folder(*words, **environment).iterdir()}

    def error(self, *words, **environment):
        return self.run(1, *words, **environment)
