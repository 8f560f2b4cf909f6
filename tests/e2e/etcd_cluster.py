"""A real etcd on loopback."""

import base64
import json
import subprocess

from harness import free_port, open_url, wait_for


def make_certificate(folder, host="127.0.0.1"):
    """One that signs itself, and serves as authority, server and client."""
    certificate, key = folder / "etcd.pem", folder / "etcd.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /O=etcd"
    files = ["-addext", f"subjectAltName=IP:127.0.0.1,IP:{host}", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    return {"authority": str(certificate), "certificate": str(certificate), "key": str(key)}


class Etcd:
    """A context manager. `settings` are the keys of nodes.yaml that lead to it."""

    def __init__(self, folder, members=1, tls=False, host="127.0.0.1"):
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.urls = [f"http{'s' * tls}://{host}:{free_port()}" for _ in range(members)]
        self.peers = [f"http://127.0.0.1:{free_port()}" for _ in range(members)]
        self.files = make_certificate(folder, host) if tls else None
        self.settings = {"etcd": self.urls, "etcd_tls": self.files}
        self.processes = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        """The members that don't run."""
        for member in set(range(len(self.urls))) - set(self.processes):
            flags = {
                "name": f"m{member}",
                "data-dir": self.folder / f"m{member}",
                "listen-client-urls": self.urls[member],
                "advertise-client-urls": self.urls[member],
                "listen-peer-urls": self.peers[member],
                "initial-advertise-peer-urls": self.peers[member],
                "initial-cluster": ",".join(f"m{i}={url}" for i, url in enumerate(self.peers)),
            }
            if self.files:
                flags["client-cert-auth"] = "true"
                flags["trusted-ca-file"], flags["cert-file"], flags["key-file"] = self.files.values()
            with (self.folder / f"m{member}.log").open("w") as log:
                command = ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
                self.processes[member] = subprocess.Popen(command, stdout=log, stderr=log)
        logs = [self.folder / f"m{member}.log" for member in self.processes]
        wait_for(lambda: all("serve client requests" in log.read_text() for log in logs), "etcd's start")

    def kill(self, *members):
        """By default, all."""
        for member in members or list(self.processes):
            process = self.processes.pop(member)
            process.kill()
            process.wait()

    def count(self, key):
        """1 or 0. Only without TLS."""
        with open_url(
            f"{self.urls[0]}/v3/kv/range", {"key": base64.b64encode(key.encode()).decode()}
        ) as reply:
            return int(json.load(reply).get("count", 0))
