"""Several heads with a real etcd, and content in a bucket.

TROUPE_HEAD_ROUNDS repeats the faults. With -rP, pytest shows for how long each kept changes from working.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from etcd_cluster import Etcd
from harness import ADAPTERS, PATIENCE, ROOT, adapters, check_answer, run, wait_for, worker
from http_tools import SHORT, get, post, send
from mock_s3 import MockS3

HEADS = ["h1", "h2", "h3"]


def heads(count):
    return [{"name": name, "devices": [], "head": True, "http": "127.0.0.1:0"} for name in HEADS[:count]]


def store_of(cluster, head):
    return cluster.state_dir / ("store" if head == HEADS[0] else f"stores/{head}")


def contents_of(cluster, head):
    return {file.name for file in store_of(cluster, head).glob("content/*/*")}


def upload(url, name, reference):
    """Under each name the content is another, and the answers are the reference's."""
    folder = ADAPTERS / "llama" / reference
    config = json.loads((folder / "adapter_config.json").read_text()) | {"revision": name}
    files = [
        ("file", ("adapter_config.json", json.dumps(config))),
        ("file", ("adapter_model.safetensors", (folder / "adapter_model.safetensors").read_bytes())),
    ]
    return requests.post(f"{url}/v1/adapters", data={"name": name}, files=files, timeout=PATIENCE)


def leader_of(url):
    """Waits until all nodes are ready, and one leads."""

    def look():
        nodes = requests.get(f"{url}/v1/status", timeout=PATIENCE).json()["nodes"]
        leaders = [node for node in nodes if node["head"]]
        whole = {node["name"] for node in nodes if node["state"] == "ready"} >= set(HEADS)
        return whole and len(leaders) == 1 and leaders[0]

    return wait_for(look, "a whole cluster with one leader")


def lose_etcd(cluster, etcd):
    """Returns once both heads know it."""

    def counts():
        return [cluster.log.count(f"{head} warning: etcd is away") for head in HEADS[:2]]

    before = counts()
    etcd.kill()
    wait_for(lambda: all(now > then for now, then in zip(counts(), before, strict=True)))


class Work:
    """Adds adapters through one front, and asks for them at each front that is not `doomed`."""

    def __init__(self, fronts):
        self.fronts = fronts
        self.doomed = []  # each time that one is, it is added
        self.spared = set(fronts)
        self.added = []  # (name, reference, fingerprint, when its call began)
        self.answered = 0
        self.over = threading.Event()

    def change(self):
        for number in itertools.takewhile(lambda _: not self.over.wait(0.1), itertools.count()):
            name, reference, began = f"n{number}", random.choice(["r1", "r5"]), time.monotonic()
            reply = upload(self.fronts["w"], name, reference)
            assert reply.status_code in (200, 503), reply.text
            if reply.ok:
                self.added.append((name, reference, reply.json()["fingerprint"], began))

    def ask(self):
        while not self.over.wait(0.05):
            faults, front = len(self.doomed), random.choice(sorted(self.spared))
            name, reference, *_ = random.choice(self.added[-5:] + random.choices(self.added, k=5))
            try:
                check_answer(self.fronts[front], name, reference)
                self.answered += 1
            except Exception:
                if front in self.spared and front not in self.doomed[faults:]:
                    raise

    @contextlib.contextmanager
    def fault(self, what, front):
        self.doomed.append(front)
        self.spared -= {front}
        began = time.monotonic()
        yield began
        print(f"{what} {front}: a change worked after {self.await_change(began) - began:.1f} s")

    def await_change(self, since):
        wait_for(lambda: self.added and self.added[-1][3] > since, "a change that works")
        return time.monotonic()


def await_contents(cluster, head, work):
    wanted = {fingerprint for _, _, fingerprint, _ in work.added}
    wait_for(lambda: wanted <= contents_of(cluster, head), f"all content on {head}")


def test_no_acknowledged_adapter_is_lost_with_a_leader_or_to_a_frozen_one(make_cluster, tmp_path):
    with Etcd(tmp_path, members=3, tls=True) as etcd, ThreadPoolExecutor() as threads:
        nodes = [*heads(3), worker("w", http="127.0.0.1:0")]
        cluster = make_cluster(nodes=nodes, peer_timeout="5s", adapters=adapters("r16"), **etcd.settings).up()
        work = Work(dict(zip([*HEADS, "w"], cluster.urls, strict=True)))
        url = work.fronts["w"]
        running = [threads.submit(work.change)]
        try:
            work.await_change(0)
            running += [threads.submit(work.ask) for _ in range(2)]
            for number in range(int(os.environ.get("TROUPE_HEAD_ROUNDS", "1"))):
                leader = leader_of(url)
                for _ in range(5):
                    work.await_change(time.monotonic())
                # The whole machine goes, with its member of etcd.
                with work.fault("killed and erased", leader["name"]):
                    os.kill(leader["pid"], signal.SIGSTOP)
                    shutil.rmtree(store_of(cluster, leader["name"]))
                    os.kill(leader["pid"], signal.SIGKILL)
                    etcd.kill(number % 3)
                etcd.start()
                await_contents(cluster, leader["name"], work)

                leader = leader_of(url)
                try:
                    with work.fault("frozen", leader["name"]):
                        os.kill(leader["pid"], signal.SIGSTOP)
                    # It knows the name, and must not serve it when it wakes.
                    assert requests.delete(f"{url}/v1/adapters/r16", timeout=PATIENCE).ok
                    late = threads.submit(
                        requests.post,
                        f"{work.fronts[leader['name']]}/v1/completions",
                        json=SHORT | {"model": "r16"},
                        timeout=PATIENCE,
                    )
                finally:
                    os.kill(leader["pid"], signal.SIGCONT)
                assert late.result().status_code == 404
                leader_of(url)
                cluster.run("adapter add", "r16", ADAPTERS / "llama/r16")
                work.spared = set(work.fronts)
        finally:
            work.over.set()
        for each in running:
            each.result()

        print(f"{len(work.added)} adapters added, and {work.answered} requests answered")
        assert work.answered > 0
        for name, reference, *_ in work.added:
            check_answer(url, name, reference)
        for head in HEADS:
            await_contents(cluster, head, work)


def test_a_store_moves_to_etcd_outlasts_its_absence_and_moves_out(make_cluster, tmp_path):
    def catalogue(cluster):
        paths = ["adapters/sql", "adapters/staged", "tenants", "audit", "usage?tenant=acme"]
        return [get(cluster, f"/v1/{path}", key="ops").json() for path in paths]

    def ask(model):
        return post(cluster, "/v1/completions", SHORT | {"model": model}, key="acme-key").status_code

    def add_tenant(name):
        return post(cluster, "/v1/tenants", {"name": name}, key="ops")

    with Etcd(tmp_path / "etcd") as etcd:
        tenants = {"ops": {"key": "ops", "admin": True}}
        cluster = make_cluster(nodes=[*heads(2), worker("w")], tenants=tenants, **etcd.settings)
        shutil.copytree(ROOT / "tests/data/stores/format-2", store_of(cluster, "h1"))
        cluster.up()
        wait_for(lambda: contents_of(cluster, "h2") == contents_of(cluster, "h1"), "the second copy")
        assert ask("sql@1") == 200

        lose_etcd(cluster, etcd)
        refused = add_tenant("refused")
        assert refused.status_code == 503
        assert "etcd is away" in refused.text
        assert ask("sql@2") == 200  # which no worker holds
        etcd.start()
        wait_for(lambda: add_tenant("later").status_code in (200, 409), "etcd's return")
        wait_for(lambda: catalogue(cluster)[-1]["data"][0]["requests"] == 3, "the usage")
        before = catalogue(cluster)
        assert [tenant["name"] for tenant in before[2]["data"]][:2] == ["acme", "later"]

        # The store that was brought in is no longer needed.
        cluster.down()
        shutil.rmtree(store_of(cluster, "h1"))
        cluster.up()
        assert catalogue(cluster) == before
        cluster.run("backup", tmp_path / "backup")

        # With the first head gone, the other tells a node that has joined to stop.
        guest = [
            "--name",
            "guest",
            "--state-dir",
            cluster.folder / "guest",
            "--devices",
            "cpu",
            "--pool",
            "32MiB",
        ]
        run("join", cluster.run("token").stdout.strip(), *guest, "--detach")
        cluster.run("drain", "h1")
        wait_for(lambda: cluster.nodes()["h2"]["head"], "the other head to lead")
        cluster.down()
        wait_for(lambda: not cluster.processes(), "the guest to stop")

        # It belongs to no other catalogue.
        cluster.edit(etcd_prefix="other")
        assert "holds changes that etcd's catalogue lacks" in cluster.run("up", "--detach", status=1).stderr

    cluster.edit(etcd=None, etcd_prefix=None, nodes=[*heads(1), worker("w")])
    assert "not whole without the key 'etcd'" in cluster.run("up", "--detach", status=1).stderr
    shutil.rmtree(store_of(cluster, "h1"))
    shutil.copytree(tmp_path / "backup", store_of(cluster, "h1"))
    cluster.up()
    assert catalogue(cluster) == before
    assert [ask(f"sql@{version}") for version in (1, 2, 3)] == [200] * 3


def test_heads_come_and_go_with_up_and_drain(make_cluster, tmp_path):
    front = worker("w", http="127.0.0.1:0")
    cluster = make_cluster(nodes=[*heads(1), front], api_key="ops", adapters=adapters("r5")).up()
    with Etcd(tmp_path) as etcd:
        cluster.edit(nodes=[*heads(2), front], **etcd.settings).up()

        # The file's adapter is not put back by a first node that has lost its own record of it.
        cluster.run("adapter add", "r5", ADAPTERS / "llama/r1", "--replace")
        (cluster.state_dir / "declared.json").unlink()
        cluster.up()
        versions = get(cluster, "/v1/adapters/r5", key="ops").json()["versions"]
        assert [(each["version"], each["traffic"]) for each in versions] == [(1, 0), (2, 1)]

        # Enough for two snapshots, after which the log's beginning is gone.
        def has_first_change():
            return etcd.count("/troupe/log/00000000000000000001") > 0

        def add_and_remove_tenant(name):
            tenant = {"name": name, "adapters": [f"{number:0200}" for number in range(1000)]}
            assert post(cluster, "/v1/tenants", tenant, key="ops").ok
            assert send(cluster, "DELETE", f"/v1/tenants/{name}", key="ops").ok

        add_and_remove_tenant("first")
        assert has_first_change()
        with ThreadPoolExecutor(8) as threads:
            wait_for(lambda: list(threads.map(add_and_remove_tenant, "abcdefgh")) and not has_first_change())
        audit = get(cluster, "/v1/audit?limit=3", key="ops").json()

        # Those that the store came from both leave.
        cluster.edit(nodes=[*heads(3), front]).up()
        wait_for(lambda: contents_of(cluster, "h3"), "the third copy")
        cluster.run("drain", "h2")
        cluster.edit(nodes=[heads(3)[2], front]).up()
        assert [name for name, node in cluster.nodes().items() if node["head"]] == ["h3"]
        assert cluster.run("status").stdout.splitlines()[3].startswith("h3 ")
        assert get(cluster, "/v1/audit?limit=3", key="ops").json() == audit
        assert post(cluster, "/v1/completions", SHORT | {"model": "r5"}, key="ops").ok
        cluster.down()


@pytest.mark.parametrize("count", [1, 2])
def test_a_bucket_holds_the_content_in_place_of_the_disks(make_cluster, tmp_path, count):
    with MockS3() as s3, Etcd(tmp_path / "etcd") if count > 1 else contextlib.nullcontext() as etcd:
        nodes = [*heads(count), worker("w")]
        cluster = make_cluster(
            nodes=nodes,
            env=s3.environment,
            store_bucket="s3://tunes/troupe/",
            **(etcd.settings if etcd else {}),
        )
        shutil.copytree(ROOT / "tests/data/stores/format-1", store_of(cluster, "h1"))
        old = contents_of(cluster, "h1")
        cluster.up()

        def in_bucket():
            return {name.removeprefix("tunes/troupe/content/")[:64] for name in s3.objects}

        wait_for(lambda: in_bucket() == old and not contents_of(cluster, "h1"), "the move")
        kept, removed = (
            upload(cluster.url, name, "r5").json()["fingerprint"] for name in ("kept", "removed")
        )
        assert in_bucket() == old | {kept, removed}
        cluster.run("adapter remove", "removed")
        wait_for(lambda: in_bucket() == old | {kept}, "the collection")

        secrets, s3.secrets = s3.secrets, {}
        refused = upload(cluster.url, "refused", "r1")
        assert refused.status_code == 503
        assert "store_bucket" in refused.text
        s3.secrets = secrets

        cluster.run("backup", tmp_path / "backup")
        assert {file.name for file in tmp_path.glob("backup/content/*/*")} == old | {kept}
        cluster.down()
        for folder in ["store", "stores"] if etcd else ["store/content"]:
            shutil.rmtree(cluster.state_dir / folder)
        cluster.up()
        check_answer(cluster.url, "kept", "r5")
        check_answer(cluster.url, "twin", "r1")
        assert get(cluster, "/v1/adapters/refused").status_code == 404

        if etcd:
            lose_etcd(cluster, etcd)
            assert "etcd is away" in upload(cluster.url, "refused", "r1").text
            assert in_bucket() == old | {kept}
        cluster.down()
