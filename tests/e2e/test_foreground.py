"""`cluster run`: nodes that something else starts and stops."""

import contextlib
import json
import subprocess

import pytest
from harness import (
    ADAPTERS,
    PATIENCE,
    adapters,
    check_answer,
    free_port,
    head,
    in_foreground,
    open_url,
    run,
    wait_for,
    worker,
)
from streams import interrupt_streams


class Nodes(contextlib.ExitStack):
    def __init__(self, make_cluster, *others, **settings):
        super().__init__()
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.cluster = make_cluster(http=port, nodes=[head(port=free_port()), *others], **settings)
        self.ports = {}

    def start(self, node, *arguments, name=None):
        name = name or node
        self.ports[name] = free_port()
        arguments = [
            self.cluster.file,
            "--node",
            node,
            "--name",
            name,
            "--probes",
            self.ports[name],
            *arguments,
        ]
        self.callback(lambda: print(self.log(name)[-3000:]))
        return self.enter_context(in_foreground("run", *arguments, log=self.cluster.folder / f"{name}.log"))

    def log(self, name):
        return (self.cluster.folder / f"{name}.log").read_text()

    def probes(self, name):
        """Whether it has started, is ready and lives."""
        with contextlib.suppress(OSError):
            urls = [
                f"http://127.0.0.1:{self.ports[name]}/health/{kind}" for kind in ["started", "ready", "live"]
            ]
            return [open_url(url).status == 200 for url in urls]

    def await_ready(self, *names):
        wait_for(lambda: all(self.probes(name) == [True] * 3 for name in names), f"{names} to be ready")


def test_the_probes_follow_a_nodes_life(make_cluster):
    with Nodes(make_cluster, worker("a")) as nodes:
        a = nodes.start("a")
        assert wait_for(lambda: nodes.probes("a")) == [False, False, True]
        first = nodes.start("head")
        nodes.await_ready("a", "head")
        assert open_url(f"{nodes.url}/health/ready").status == 200
        check_answer(nodes.url, "base")

        first.kill()
        wait_for(lambda: "serving on without it" in nodes.log("a"))
        assert nodes.probes("a") == [True] * 3
        nodes.start("head")
        nodes.await_ready("head")

        a.terminate()
        assert a.wait(PATIENCE) == 0
        wait_for(lambda: nodes.probes("head") == [True, False, True])
        assert b"no worker" in open_url(f"{nodes.url}/health/ready").read()


def test_sigterm_hands_a_replicas_streams_to_another(make_cluster):
    with Nodes(make_cluster, worker("a"), adapters=adapters("r5")) as nodes:
        _, leaving, _ = nodes.start("head"), nodes.start("a", name="a-1"), nodes.start("a", name="a-2")
        nodes.await_ready("head", "a-1", "a-2")
        interrupt_streams(nodes.url, leaving.terminate, length=300)
        assert leaving.wait(PATIENCE) == 0
        wait_for(lambda: set(nodes.cluster.nodes()) == {"head", "a-2"})


def test_a_killed_replica_is_forgotten_and_a_listed_node_is_not(make_cluster):
    with Nodes(make_cluster, worker("a"), peer_timeout="5s", grace=0) as nodes:
        _, listed, replica = nodes.start("head"), nodes.start("a"), nodes.start("a", name="a-1")
        nodes.await_ready("head", "a", "a-1")
        listed.kill()
        replica.kill()
        wait_for(lambda: "a-1" not in nodes.cluster.nodes())
        assert nodes.cluster.nodes()["a"]["state"] == "down"


def test_a_group_forms_across_nodes_and_the_file_is_followed(make_cluster):
    declared = adapters("r5") | {"late": "missing"}
    with Nodes(make_cluster, worker("a"), worker("b"), tensor_parallel=2, adapters=declared) as nodes:
        for name in ["head", "a", "b"]:
            nodes.start(name)
        nodes.await_ready("head", "a", "b")
        check_answer(nodes.url, "r5")
        assert "adapter 'late'" in nodes.log("head")

        nodes.cluster.edit(colour="red")
        wait_for(lambda: "unknown key 'colour'" in nodes.log("head"))
        check_answer(nodes.url, "r5")

        nodes.cluster.edit(colour=None, adapters={"late": str(ADAPTERS / "llama/r1")}, max_running=9)
        wait_for(lambda: open_url(f"{nodes.url}/v1/models/r5").status == 404)
        check_answer(nodes.url, "late", "r1")
        assert "only after a restart" in nodes.log("head")

        nodes.cluster.edit(api_key="a-key-that-is-long-enough")
        wait_for(lambda: open_url(f"{nodes.url}/v1/models").status == 401)


def test_commands_know_the_files_settings_without_a_record(make_cluster, tmp_path):
    with Nodes(make_cluster, worker("a"), other_names=["alias"], tenants={"ops": {"key": "ops"}}) as nodes:
        nodes.start("head")
        nodes.start("a")
        nodes.await_ready("head", "a")
        cluster = nodes.cluster
        body = {"model": "alias", "prompt": "The", "max_tokens": 1}
        (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
        assert "1/1 lines, 0 failed" in cluster.run("batch", tmp_path / "in", "-o", tmp_path / "out").stderr
        assert [each["name"] for each in json.loads(cluster.run("tenant list", "--json").stdout)] == ["ops"]
        assert "is in nodes.yaml" in cluster.run("tenant add", "ops", status=1).stderr
        assert "give a front's URL" in cluster.run("bench", status=1).stderr


def test_keys_come_from_a_folder_and_settings_from_the_environment(make_cluster, tmp_path, monkeypatch):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for rest in [
        "-subj /CN=authority -keyout ca.key -out ca.crt",
        "-subj /CN=node -CA ca.crt -CAkey ca.key -keyout tls.key -out tls.crt",
    ]:
        subprocess.run(f"{request} {rest}".split(), cwd=tmp_path, check=True, capture_output=True)
    monkeypatch.setenv("TROUPE_KEYS", str(tmp_path))
    monkeypatch.setenv("TROUPE_HOST", "127.0.0.1")
    with Nodes(make_cluster, worker("a", host="a.invalid")) as nodes:
        nodes.start("head")
        nodes.start("a")
        nodes.await_ready("head", "a")
        check_answer(nodes.url, "base")
        assert nodes.cluster.nodes()["a"]["host"] == "127.0.0.1"
        assert not (nodes.cluster.state_dir / "keys").exists()
        assert (
            "runs here already" in run("run", nodes.cluster.file, status=1, env={"TROUPE_NODE": "a"}).stderr
        )


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, ["--node", "a"], "needs a `port`"),
        ({}, ["--node", "z"], "no node 'z'"),
        ({"nodes": [head()]}, ["--node", "head", "--name", "other"], "has no replicas"),
        ({"nodes": [head()]}, ["--node", "head", "--host", "0.0.0.0"], "can't be 0.0.0.0"),
        ({"nodes": [head()]}, ["--node", "head", "--keys", "nowhere"], "nowhere/ca.crt"),
        ({"autoscale": {"max": 2, "start": ["true"], "stop": ["true"]}}, ["--node", "a"], "'autoscale'"),
    ],
)
def test_a_mistake_is_named(make_cluster, settings, arguments, message):
    assert message in make_cluster(**settings).run("run", *arguments, status=1).stderr
