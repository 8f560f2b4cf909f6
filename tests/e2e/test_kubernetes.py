"""The Helm chart on a real API server, with its Pods as processes. See kubelet.py for what is imitated."""

import contextlib
import itertools
import json
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import control_plane
import namespaces
import pytest
import tritonclient.grpc
import yaml
from control_plane import ControlPlane, helm
from etcd_cluster import Etcd
from harness import ROOT, check_answer, complete, open_url, wait_for
from kubelet import Kubelet
from streams import check_unbroken, stream

CHART = ROOT / "packaging/helm/troupe"
NAMESPACE = "serving"
LEAST = {"image": "troupe", "settings": {"model": "/data/models/llama"}}
needs_helm = pytest.mark.skipif(bool(control_plane.lacks("helm")), reason=str(control_plane.lacks("helm")))


def merged(values, changes):
    both = {key: merged(values[key], changes[key]) for key in changes if isinstance(values.get(key), dict)}
    return values | changes | both


class Release:
    """The chart under one name, in a namespace that enforces the restricted Pod security standard."""

    def __init__(self, api, kubelet):
        self.api, self.kubelet = api, kubelet
        self.values = merged(
            LEAST,
            {
                "settings": {
                    "name": "base",
                    "peer_timeout": "30s",
                    "adapters": {"r5": "/data/adapters/llama/r5"},
                },
                "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
                "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
                "service": {"grpcPort": 9001},
                "fronts": {"leaveSeconds": 2},
                "workers": {"gpus": 0, "node": {"pool": "32MiB", "threads": 1}},
            },
        )

    def change(self, **changes):
        self.values = merged(self.values, changes)
        arguments = ["upgrade", "--install", "troupe", CHART, "--namespace", NAMESPACE]
        result = helm(self.api.folder, *arguments, values=self.values)
        assert result.returncode == 0, result.stderr
        wait_for(self.is_settled, "the rollout")

    def is_settled(self):
        wanted = 0
        for kind in ["deployments", "statefulsets"]:
            for each in self.api.get(f"/apis/apps/v1/namespaces/{NAMESPACE}/{kind}")["items"]:
                counts = {each["status"].get(key) for key in ["replicas", "updatedReplicas", "readyReplicas"]}
                seen = each["status"].get("observedGeneration") == each["metadata"]["generation"]
                if not seen or counts != {each["spec"]["replicas"]}:
                    return time.sleep(0.3)
                wanted += each["spec"]["replicas"]
        return wanted == len(self.pods()) and self.urls()

    def pods(self):
        return {pod for role in ["head", "front", "worker"] for pod in self.kubelet.running(role)}

    def urls(self, name="http"):
        """Where the Service sends a new connection to its port of that name."""
        endpoints = self.kubelet.endpoints()
        return [
            f"http://{each['addresses'][0]}:{ports[name]}"
            for service, ports, each in endpoints
            if service == "troupe"
        ]

    def nodes(self):
        with open_url(f"{self.urls()[0]}/v1/status") as reply:
            return {node["name"]: node for node in json.load(reply)["nodes"]}

    @contextlib.contextmanager
    def traffic(self):
        """Short answers and long streams through the Service, each checked. Fails if any does."""
        done = threading.Event()

        def ask(call):
            for turn in itertools.count():
                urls = self.urls()
                call(urls[turn % len(urls)])
                if done.wait(0.3):
                    return

        def long_stream(url):
            received = list(stream(url, "r5", 600, seed=1))
            check_unbroken(self.urls()[0], "r5", 600, received)

        with ThreadPoolExecutor() as threads:
            callers = [
                threads.submit(ask, call) for call in [long_stream, lambda url: check_answer(url, "r5")]
            ]
            try:
                yield
            finally:
                done.set()
        for caller in callers:
            caller.result()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if reason := control_plane.why_unavailable():
        pytest.skip(reason)
    with namespaces.own_network(), ControlPlane(tmp_path_factory.mktemp("api")) as api:
        api.start()
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        api.call("POST", "/api/v1/namespaces", {"metadata": {"name": NAMESPACE, "labels": labels}})
        with Kubelet(
            api, NAMESPACE, tmp_path_factory.mktemp("pods"), {"data": ROOT / "tests/data"}
        ) as kubelet:
            release = Release(api, kubelet)
            with showing_logs(kubelet):
                release.change(settings={"adapters": {"broken": "/data/models"}})
            yield release


@contextlib.contextmanager
def showing_logs(kubelet):
    """pytest shows them for a test that failed."""
    try:
        yield
    finally:
        for pod in kubelet.pods.values():
            lines = pod.log.read_text().splitlines() if pod.log.exists() else []
            print(
                pod.name, pod.exits, *[line for line in lines if '"status":200' not in line][-20:], sep="\n"
            )


@pytest.fixture
def troupe(release):
    with showing_logs(release.kubelet):
        yield release


def test_it_installs_and_serves_beside_a_bad_adapter(troupe):
    for url in troupe.urls():
        check_answer(url, "base")
        check_answer(url, "r5")
    with tritonclient.grpc.InferenceServerClient(
        troupe.urls("grpc")[0].removeprefix("http://"), channel_args=[("grpc.enable_http_proxy", 0)]
    ) as triton:
        assert triton.is_server_ready()
    (head,) = troupe.kubelet.running("head")
    assert "adapter 'broken'" in head.log.read_text()
    status = json.loads(head.execute("cluster", "status", "/etc/troupe/nodes.yaml", "--json"))
    assert {node["name"] for node in status["nodes"]} == {pod.name for pod in troupe.pods()}

    budgets = troupe.api.get(f"/apis/policy/v1/namespaces/{NAMESPACE}/poddisruptionbudgets")["items"]
    guarded = {budget["metadata"]["name"]: budget["status"]["expectedPods"] for budget in budgets}
    assert guarded == {"troupe-head": 1, "troupe-front": 2, "troupe-worker": 1}


def busy_workers(troupe):
    """Sends enough for any number of them, and returns those that have ever answered."""
    with ThreadPoolExecutor(32) as threads:
        list(
            threads.map(
                lambda first: complete(troupe.urls()[0], "r5", [first], max_tokens=200, ignore_eos=True),
                range(32),
            )
        )
    return [worker for node in troupe.nodes().values() for worker in node["workers"] if worker["completed"]]


def test_workers_scale_and_roll_with_no_request_failed(troupe):
    before = set(troupe.kubelet.pods.values())
    others = troupe.pods() - set(troupe.kubelet.running("worker"))
    with troupe.traffic():
        troupe.change(workers={"replicas": 3})
        wait_for(lambda: len(busy_workers(troupe)) == 3, "each worker to have answered")
        troupe.change(workers={"replicas": 1})
        (old,) = troupe.kubelet.running("worker")
        troupe.change(workers={"node": {"pool": "40MiB"}})
    assert old not in troupe.pods() and others < troupe.pods()
    assert [pod.exits for pod in set(troupe.kubelet.pods.values()) | before if not pod.is_alive()] == [
        [0]
    ] * 3
    assert set(troupe.nodes()) == {pod.name for pod in troupe.pods()}


def test_everything_rolls_at_once_and_finds_the_head_at_its_new_address(troupe):
    before = troupe.pods()
    (head,) = troupe.kubelet.running("head")
    head.execute("cluster", "adapter", "add", "/etc/troupe/nodes.yaml", "r1", "/data/adapters/llama/r1")
    with troupe.traffic():
        troupe.change(settings={"max_running": 48})
    assert not before & troupe.pods()
    assert [pod.exits for pod in before] == [[0]] * len(before)
    check_answer(troupe.urls()[0], "r1")


def test_a_changed_adapter_restarts_nothing(troupe):
    before = troupe.pods()
    troupe.change(settings={"adapters": {"broken": "/data/adapters/llama/r16"}})
    wait_for(lambda: open_url(f"{troupe.urls()[0]}/v1/models/broken").status == 200)
    check_answer(troupe.urls()[0], "broken", "r16")
    assert troupe.pods() == before and not any(pod.exits for pod in before)


def test_a_killed_container_comes_back_under_its_name(troupe):
    (worker,) = troupe.kubelet.running("worker")
    worker.signal(signal.SIGKILL)
    wait_for(lambda: worker.exits and worker.probe("readinessProbe") == 200)
    wait_for(troupe.is_settled)
    check_answer(troupe.urls()[0], "r5")


def test_one_head_becomes_three_and_the_leader_is_lost_with_its_disk(troupe, tmp_path):
    def add(name):
        head = next(pod for pod in troupe.kubelet.running("head") if pod.ready and not pod.deleted)
        head.execute(
            "cluster", "adapter", "add", "/etc/troupe/nodes.yaml", name, f"/data/adapters/llama/{name}"
        )

    add("dora")
    with Etcd(tmp_path / "etcd", tls=True, host="10.77.0.254") as etcd:
        files = zip(["ca.crt", "tls.crt", "tls.key"], etcd.files.values(), strict=True)
        secret = {
            "metadata": {"name": "etcd"},
            "stringData": {name: Path(file).read_text() for name, file in files},
        }
        troupe.api.call("POST", f"{troupe.kubelet.core}/secrets", secret)
        with troupe.traffic():
            troupe.change(etcdSecret="etcd", settings={"etcd": etcd.urls})
            troupe.change(heads={"replicas": 3})
            add("r16")
            nodes = troupe.nodes()
            (leader,) = [pod for pod in troupe.pods() if nodes[pod.name]["head"]]
            troupe.api.call("DELETE", leader.path)
            leader.signal(signal.SIGKILL)
            shutil.rmtree(troupe.kubelet.folder / f"home-{leader.name}")
            wait_for(lambda: leader not in troupe.pods() and troupe.is_settled())
        for name in ["dora", "r16"]:
            check_answer(troupe.urls()[0], name)
        assert [node["head"] for node in troupe.nodes().values()].count(True) == 1


def rendered(folder, **changes):
    result = helm(folder, "template", "troupe", CHART, values=merged(LEAST, changes))
    assert result.returncode == 0, result.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(result.stdout) if each
    }


@needs_helm
def test_a_worker_asks_for_the_gpus_that_its_groups_name(tmp_path):
    objects = rendered(tmp_path, settings={"tensor_parallel": 2}, workers={"gpus": 4})
    (container,) = objects["Deployment", "troupe-worker"]["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 4
    nodes = yaml.safe_load(objects["ConfigMap", "troupe"]["data"]["nodes.yaml"])["nodes"]
    assert nodes[-1]["devices"] == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]


@needs_helm
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"settings": {"tensor_parallel": 2}, "workers": {"gpus": 3}}, "workers.gpus"),
        ({"settings": {"model": ""}}, "settings.model"),
        ({"settings": {"http": "9000"}}, "settings.http"),
        ({"settings": {"grace": "2m"}}, "settings.grace"),
        ({"heads": {"replicas": 3}}, "settings.etcd"),
        ({"image": ""}, "Containerfile"),
        ({"autoscaler": {"enabled": True}}, "autoscaler.prometheus"),
    ],
)
def test_a_mistake_in_the_values_is_named(tmp_path, changes, named):
    result = helm(tmp_path, "template", "troupe", CHART, values=merged(LEAST, changes))
    assert result.returncode == 1 and named in result.stderr


@needs_helm
@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_the_autoscalers_query_gives_the_mean_wait(tmp_path):
    objects = rendered(tmp_path, autoscaler={"enabled": True, "prometheus": "http://prometheus:9090"})
    assert "replicas" not in objects["Deployment", "troupe-worker"]["spec"]
    (trigger,) = objects["ScaledObject", "troupe-worker"]["spec"]["triggers"]
    # Both fronts see the same 12 requests wait, and each finishes 2 a second.
    series = [
        {"series": f'{name}{{namespace="default",pod="troupe-front-{pod}"}}', "values": values}
        for pod in "ab"
        for name, values in [
            ("vllm:num_requests_waiting", "12+0x30"),
            ("vllm:request_success_total", "0+20x30"),
        ]
    ]
    check = {"expr": trigger["metadata"]["query"], "eval_time": "4m", "exp_samples": [{"value": 3}]}
    tests = [{"interval": "10s", "input_series": series, "promql_expr_test": [check]}]
    (tmp_path / "test.yaml").write_text(json.dumps({"tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yaml"], check=True)
