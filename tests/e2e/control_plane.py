"""Kubernetes's real API server and controllers over a real etcd. Start it within namespaces.own_network()."""

import contextlib
import json
import os
import secrets
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request

import namespaces
from harness import PATIENCE, ROOT, wait_for

PATH = f"{ROOT}/build/kubernetes/bin:{os.environ['PATH']}"
SERVER = "https://127.0.0.1:6443"
CONTROLLERS = "deployment,replicaset,statefulset,endpointslice,disruption,serviceaccount"


def lacks(*programs):
    missing = [program for program in programs if not shutil.which(program, path=PATH)]
    return f"needs {', '.join(missing)}; see scripts/install-kubernetes" if missing else None


def why_unavailable():
    programs = ["helm", "kube-apiserver", "kube-controller-manager", "etcd", "bwrap", "setpriv", "openssl"]
    return lacks(*programs) or namespaces.why_unavailable()


def helm(folder, *arguments, values=None):
    """Sees only the settings in `folder`, and so no cluster of the machine's owner."""
    environment = {"PATH": PATH, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}
    return subprocess.run(
        ["helm", *map(str, arguments), "--values=-"],
        input=json.dumps(values or {}),
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.token = secrets.token_hex(16)

    def start(self):
        key, certificate = self.folder / "api.key", self.folder / "api.crt"
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=api -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run(
            [*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        (self.folder / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        settings = {
            "clusters": [
                {"name": "c", "cluster": {"server": SERVER, "certificate-authority": str(certificate)}}
            ],
            "users": [{"name": "u", "user": {"token": self.token}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(settings))
        trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)

        self._run("etcd", "--data-dir=etcd")
        self._run(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=10.77.0.254",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--token-auth-file=tokens",
            "--tls-cert-file=api.crt",
            "--tls-private-key-file=api.key",
            "--service-account-issuer=test",
            "--service-account-key-file=api.key",
            "--service-account-signing-key-file=api.key",
        )
        wait_for(self._is_ready, "the API server")
        self._run(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig",
            f"--controllers={CONTROLLERS}",
            "--leader-elect=false",
            "--secure-port=0",
        )
        return self

    def _run(self, *command):
        log = self.enter_context((self.folder / f"{command[0]}.log").open("w"))
        process = subprocess.Popen(command, cwd=self.folder, env={"PATH": PATH}, stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)

    def _is_ready(self):
        with contextlib.suppress(OSError):
            return self._send("GET", "/readyz") == b"ok"

    def _send(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(SERVER + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=PATIENCE) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            raise OSError(f"{method} {path}: {error.read().decode()}") from None

    def call(self, method, path, body=None):
        return json.loads(self._send(method, path, body))

    def get(self, path):
        return self.call("GET", path)
