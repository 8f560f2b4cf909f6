"""Stands in for the scheduler, the kubelet, the Pod network and DNS of one namespace.

A Pod's own command runs as process 1 under the Pod's user, with its own address and a read-only root that has
its volumes at their paths. In place of the image it gets this machine's /usr and the `cluster` under test.
Resources, affinities and network policies have no effect.
"""

import base64
import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

from harness import ENVIRONMENT, PROGRAM, open_url, wait_for
from namespaces import ip

NODE = "machine"


class Kubelet(threading.Thread):
    """`claims` has the folders of some PersistentVolumeClaims. Any other begins empty."""

    def __init__(self, api, namespace, folder, claims):
        super().__init__()
        self.api, self.namespace, self.folder, self.claims = api, namespace, folder, claims
        self.core = f"/api/v1/namespaces/{namespace}"
        self.hosts = folder / "hosts"
        self.pods = {}  # by uid, those that have ended too
        self.numbers = itertools.count(1)
        self.done = threading.Event()
        self.hosts.touch()
        api.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}})

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        for thread in [self, *self.pods.values()]:
            thread.join()

    def run(self):
        while not self.done.wait(0.25):
            for found in self.api.get(f"{self.core}/pods")["items"]:
                uid = found["metadata"]["uid"]
                if uid not in self.pods:
                    self.pods = self.pods | {uid: Pod(self, found, next(self.numbers))}
                    self.pods[uid].start()
                self.pods[uid].deleted = "deletionTimestamp" in found["metadata"]
            self._publish_names()

    def endpoints(self):
        """Yields the service, its ports by name and the endpoint, for each that is ready."""
        for part in self.api.get(f"/apis/discovery.k8s.io/v1/namespaces/{self.namespace}/endpointslices")[
            "items"
        ]:
            for endpoint in part["endpoints"] or []:
                if endpoint["conditions"]["ready"]:
                    yield (
                        part["metadata"]["labels"]["kubernetes.io/service-name"],
                        {port["name"]: port["port"] for port in part["ports"]},
                        endpoint,
                    )

    def _publish_names(self):
        text = "".join(
            f"{endpoint['addresses'][0]} {endpoint['hostname']}.{service}.{self.namespace}.svc\n"
            for service, _, endpoint in self.endpoints()
            if "hostname" in endpoint
        )
        if text != self.hosts.read_text():
            self.hosts.write_text(text)

    def running(self, role):
        return [pod for pod in self.pods.values() if pod.role == role and pod.is_alive()]


class Pod(threading.Thread):
    def __init__(self, kubelet, found, number):
        super().__init__(name=found["metadata"]["name"])
        self.kubelet, self.api, self.spec = kubelet, kubelet.api, found["spec"]
        self.role = found["metadata"]["labels"]["app.kubernetes.io/component"]
        (self.container,) = self.spec["containers"]
        self.path = f"{kubelet.core}/pods/{self.name}"
        self.link, self.address = f"pod{number}", f"10.77.0.{number}"
        self.folder = kubelet.folder / self.link
        self.log = self.folder / "log"
        self.deleted = self.ready = False
        self.exits = []  # the status of each of its processes
        self.folder.mkdir()

    def run(self):
        self.api.call(
            "POST", f"{self.path}/binding", {"metadata": {"name": self.name}, "target": {"name": NODE}}
        )
        with self._network() as self.sandbox:
            self._report(False)
            while not self.deleted and not self.kubelet.done.wait(0.2):
                self._run_container()
                self._report(False)
        self.api.call("DELETE", self.path, {"gracePeriodSeconds": 0})

    @contextlib.contextmanager
    def _network(self):
        with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
            ours = os.readlink("/proc/thread-self/ns/net")
            wait_for(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != ours)
            ip(f"link add {self.link} type veth peer name eth0 netns {holder.pid}")
            ip(f"link set {self.link} master hub up")
            for command in [f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                ip(command, inside=holder.pid)
            yield holder.pid

    def _report(self, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIPs": [{"ip": self.address}], "conditions": conditions}
        self.api.call("PATCH", f"{self.path}/status", {"status": status | {"podIP": self.address}})
        self.ready = ready

    def _run_container(self):
        environment = self._environment()
        words = self.container["command"] + self.container["args"]
        command = [re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word) for word in words]
        with self.log.open("a") as log:
            process = subprocess.Popen(self._enter() + command, env=environment, stdout=log, stderr=log)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        self.pid = wait_for(lambda: process.poll() is not None or children.read_text())
        started = False
        while process.poll() is None and not self.deleted and not self.kubelet.done.wait(0.5):
            started = started or self.probe("startupProbe") == 200
            if started and (self.probe("readinessProbe") == 200) != self.ready:
                self._report(not self.ready)
            if started and self.probe("livenessProbe") == 503:
                self.signal(signal.SIGKILL)
            for volume in self.spec["volumes"]:
                if "configMap" in volume:
                    self._folder_of(volume)
        if process.poll() is None and self.deleted:
            time.sleep(
                self.container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
            )
            self.signal(signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(self.spec["terminationGracePeriodSeconds"])
        if process.poll() is None:
            self.signal(signal.SIGKILL)
        self.exits.append(process.wait())

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(self.pid), number)

    def probe(self, kind):
        target = self.container[kind]["httpGet"]
        (port,) = [
            port["containerPort"] for port in self.container["ports"] if port["name"] == target["port"]
        ]
        with contextlib.suppress(OSError), open_url(f"http://{self.address}:{port}{target['path']}") as reply:
            return reply.status

    def execute(self, *command):
        """As `kubectl exec` does."""
        result = subprocess.run(
            [*self._enter(), *command], env=self._environment(), capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _secret(self, name):
        data = self.api.get(f"{self.kubelet.core}/secrets/{name}")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _environment(self):
        fields = {"metadata.name": self.name, "status.podIP": self.address}
        environment = ENVIRONMENT | {"PATH": "/opt/troupe/bin:/usr/bin"}
        for variable in self.container["env"]:
            match variable:
                case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                    value = fields[path]
                case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                    value = self._secret(name)[key]
                case _:
                    value = variable["value"]
            environment[variable["name"]] = value
        return environment

    def _folder_of(self, volume):
        folder, files, mode = self.folder / volume["name"], {}, 0
        match volume:
            case {"persistentVolumeClaim": {"claimName": claim}} if claim in self.kubelet.claims:
                return self.kubelet.claims[claim]
            case {"persistentVolumeClaim": {"claimName": claim}}:
                folder = self.kubelet.folder / claim
            case {"configMap": {"name": name, "defaultMode": mode}}:
                files = self.api.get(f"{self.kubelet.core}/configmaps/{name}")["data"]
            case {"secret": {"secretName": name, "defaultMode": mode}}:
                files = self._secret(name)
        group = self.spec["securityContext"]["fsGroup"]
        folder.mkdir(exist_ok=True)
        shutil.chown(folder, group=group)
        folder.chmod(0o2775)
        for name, text in files.items():
            if not (folder / name).exists() or (folder / name).read_text() != text:
                (folder / ".new").write_text(text)
                (folder / ".new").chmod(mode)
                (folder / ".new").rename(folder / name)
        return folder

    def _enter(self):
        words = ["nsenter", f"--net=/proc/{self.sandbox}/ns/net", "bwrap", "--unshare-pid", "--as-pid-1"]
        words += "--proc /proc --dev /dev --ro-bind /sys /sys --ro-bind /usr /usr --dir /etc".split()
        for name in ["bin", "lib", "lib64"]:
            words += ["--symlink", f"usr/{name}", f"/{name}"]
        words += ["--ro-bind", self.kubelet.hosts, "/etc/hosts"]
        words += ["--dir", "/opt/troupe/bin", "--ro-bind", PROGRAM, "/opt/troupe/bin/cluster"]
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            words += ["--dir", mount["mountPath"], "--ro-bind" if mount.get("readOnly") else "--bind"]
            words += [self._folder_of(volumes[mount["name"]]), mount["mountPath"]]
        user = self.spec["securityContext"]
        words += ["--chdir", "/", "--remount-ro", "/", "setpriv", "--no-new-privs", "--inh-caps=-all"]
        return words + [
            f"--reuid={user['runAsUser']}",
            f"--regid={user['runAsGroup']}",
            f"--groups={user['fsGroup']}",
        ]
