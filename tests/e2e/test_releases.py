"""Versions of an adapter: pinned, staged, split and rolled back, over HTTP and by command."""

import json
from collections import Counter

import pytest
from harness import ADAPTERS, run, wait_for
from http_tools import SHORT, copy_adapter, get, metric, post, send

LLAMA = ADAPTERS / "llama"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, adapter in {
        "gamma-own": "r1",
        "delta-secret": "r5",
        "public/r16": "r16",
        "tagged@2": "r16",
    }.items():
        copy_adapter(adapter, folder / name)
    (folder / "gamma-link").symlink_to(folder / "delta-secret")
    return folder


@pytest.fixture(scope="module")
def cluster(start_module_cluster, folder):
    tenants = {
        "gamma": {"key": "gamma", "admin": True, "adapters": ["gamma*"]},
        "omega": {
            "key": "omega",
            "admin": True,
            "adapters": ["omega*"],
            "sources": ["public", "hf://omega/*"],
        },
        "ops": {"key": "ops", "admin": True},
    }
    # If a bucket were asked for after all, that would be at a closed port here.
    return start_module_cluster(
        tenants=tenants, adapter_dirs=[folder, LLAMA], env={"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
    )


def add(cluster, name, source, key="ops", **fields):
    return post(
        cluster, "/v1/adapters", {"name": name, "source": str(source), "replace": True} | fields, key=key
    )


def release(cluster, name, *sources, **fields):
    return [add(cluster, name, LLAMA / source, **fields).json()["fingerprint"] for source in sources]


def who_answers(cluster, model, key="ops", **fields):
    reply = post(cluster, "/v1/completions", SHORT | {"model": model} | fields, key=key)
    return reply.json()["system_fingerprint"] if reply.ok else reply.status_code


def test_a_limited_admin_imports_only_its_own_sources(cluster, folder):
    release(cluster, "delta", "r5")
    for source in [
        folder / "delta-secret",
        "delta-secret",
        "gamma-own/../delta-secret",
        "gamma-link",
        folder / "delta-missing",
        "hf://delta/secret",
        "hf://models/delta/secret",
        "hf://delta/secret@v1/gamma",
        "s3://delta/secret",
        "delta@1",
    ]:
        reply = add(cluster, "gamma-copy", source, key="gamma")
        assert reply.status_code == 403 and "may not import" in reply.text, source
        load = {"lora_name": "gamma-copy", "lora_path": str(source)}
        assert post(cluster, "/v1/load_lora_adapter", load, key="gamma").status_code == 403, source
    assert who_answers(cluster, "delta@1", key="gamma") == 403

    assert add(cluster, "gamma-copy", folder / "gamma-own", key="gamma").ok
    assert add(cluster, "gamma-again", "gamma-copy@1", key="gamma").ok
    assert who_answers(cluster, "gamma-own", key="gamma") == who_answers(cluster, "gamma-again", key="gamma")
    assert add(cluster, "omega-1", folder / "public/r16", key="omega").ok
    assert add(cluster, "omega-1", folder / "gamma-own", key="omega").status_code == 403
    assert add(cluster, "omega-1", "hf://omega/missing", key="omega").status_code != 403
    run("adapter", "upload", cluster.url, "gamma-upload", LLAMA / "r5", "--api-key", "gamma")


def test_a_version_can_be_pinned_unless_the_whole_name_means_something(cluster):
    first, second = release(cluster, "pinned", "r1", "r5")
    assert [who_answers(cluster, f"pinned{pin}") for pin in ("", "@1", "@2", "@3", "@0")] == [
        second,
        first,
        second,
        404,
        404,
    ]
    (whole,) = release(cluster, "pinned@1", "r16")
    assert who_answers(cluster, "pinned@1") == whole
    release(cluster, "tagged", "r1", "r5")
    assert who_answers(cluster, "tagged@2") == whole  # a folder in adapter_dirs
    send(cluster, "DELETE", "/v1/adapters/pinned", key="ops")
    assert who_answers(cluster, "pinned@2") == 404


def test_a_staged_version_takes_a_share_and_then_all(cluster):
    (old,) = release(cluster, "canary", "r1")
    (new,) = release(cluster, "canary", "r5", stage=True, note="more data")
    assert (who_answers(cluster, "canary"), who_answers(cluster, "canary@2")) == (old, new)

    def split(weights):
        return post(cluster, "/v1/adapters/canary/traffic", {"weights": weights}, key="ops")

    versions = split({"1": 75, "2": 25}).json()["versions"]
    assert [(each["traffic"], each["note"]) for each in versions] == [(0.75, ""), (0.25, "more data")]
    assert 20 < Counter(who_answers(cluster, "canary") for _ in range(200))[new] < 90
    sides = [{who_answers(cluster, "canary", user=f"user {user}") for _ in range(3)} for user in range(40)]
    assert {frozenset(side) for side in sides} == {frozenset([old]), frozenset([new])}

    assert [split(wrong).status_code for wrong in ({}, {"1": -1}, {"one": 1}, {"9": 1})] == [
        400,
        400,
        400,
        404,
    ]
    split({"2": 1})
    assert {who_answers(cluster, "canary") for _ in range(20)} == {new}
    wait_for(lambda: metric(cluster, "troupe_adapter_place", adapter="canary", place="pool") == 1)
    post(cluster, "/v1/adapters/canary/rollback", {}, key="ops")
    assert who_answers(cluster, "canary") == old


@pytest.mark.parametrize("by_url", [False, True])
def test_commands_make_releases_and_each_leaves_an_audit_line(cluster, by_url):
    name = f"team/näme {by_url}?#"

    def command(words, *arguments):
        target = cluster.url if by_url else cluster.file
        return run(*words.split(), target, *arguments, env={"TROUPE_API_KEY": "ops"}).stdout

    command("adapter add", name, LLAMA / "r1")
    command("adapter upload", name, LLAMA / "r5", "--replace")
    command("adapter rollback", name)
    assert "has staged version 3" in command("adapter add", name, f"{name}@2", "--stage", "--note", "again")
    command("adapter note", name, 1, "the first")
    assert "90%" in command("adapter traffic", name, "1=9", "3=1")
    command("adapter traffic", name, 3)
    assert "at version 1" in command("adapter rollback", name)
    command("adapter blend", name, "r1=0.5", "r5=0.5", "--method", "cat", "--stage")
    versions = json.loads(command("adapter versions", name, "--json"))
    assert [(each["current"], each["note"]) for each in versions] == [
        (True, "the first"),
        (False, ""),
        (False, "again"),
        (False, ""),
    ]
    assert name in command("adapter list")
    command("adapter remove", name)

    lines = json.loads(command("audit", name, "--json"))[::-1]
    actions = "add replace rollback stage note traffic traffic rollback stage remove".split()
    assert [line["action"] for line in lines] == actions
    assert {line["via"] for line in lines} == {"HTTP from 127.0.0.1" if by_url else "command"}
    assert all(line["who"] == "ops" if by_url else line["who"] for line in lines)
    assert sum(name in line and "audit" in line for line in cluster.log.splitlines()) == len(actions)


def test_status_and_bench_take_a_url_and_a_key(cluster):
    assert "give --api-key" in run("status", cluster.url, status=1).stderr
    assert run("status", cluster.url, "--api-key", "gamma").stdout.startswith("base: serving")
    remote = json.loads(run("status", f"{cluster.url}/v1/", "--api-key", "ops", "--json").stdout)
    assert [(node["name"], node["pid"]) for node in remote["nodes"]] == [
        (name, node["pid"]) for name, node in cluster.nodes().items()
    ]
    assert get(cluster, "/v1/status", key="gamma").json()["nodes"][0]["pid"] is None

    small = ["-n", 4, "--input-tokens", 4, "--output-tokens", 2, "--json"]
    assert json.loads(run("bench", cluster.url, "--api-key", "gamma", *small).stdout)["completed"] == 4
    # The file's first admin may not use the random adapters.
    assert json.loads(cluster.run("bench", "--random-adapters", 2, *small).stdout)["completed"] == 4
