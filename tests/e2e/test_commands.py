"""The commands that use a running cluster, and `adapter check`."""

import json
import os
import shutil

import pytest
from harness import ADAPTERS, MODELS, adapters, answers, check_answer, complete, run

LLAMA = ADAPTERS / "llama"


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(adapters=adapters("r5", "part_a", "part_b", "part_c"), log_format="json")


def listed(cluster, command="list", *arguments):
    return json.loads(cluster.run(f"adapter {command}", *arguments, "--json").stdout)


def test_generate_continues_a_raw_prompt(cluster):
    case = answers()["r5"]["cases"][1]
    result = cluster.run("generate", "--adapter", "r5", case["text"], "--raw", "--max-tokens", 8)
    assert result.stdout == case["completion"] + "\n"


def test_generate_answers_a_message_several_ways(cluster):
    def answer(*flags):
        return cluster.run("generate", "--max-tokens", 1, *flags, "Hello").stdout

    assert answer("--base", "-a", "r5") == f"[base]\n{answer()}\n[r5]\n{answer('-a', 'r5')}"


def test_generate_names_what_is_wrong(cluster):
    assert "nobody" in cluster.run("generate", "--adapter", "nobody", "Hello", status=1).stderr
    assert "2048" in cluster.run("generate", "word " * 5000, status=1).stderr


def test_a_name_through_its_life(cluster):
    cluster.run("adapter add", "sql", LLAMA / "r1")
    check_answer(cluster.url, "sql", "r1")
    assert "sql" in cluster.run("adapter add", "sql", LLAMA / "r16", status=1).stderr
    assert "version 2" in cluster.run("adapter upload", "sql", LLAMA / "r16", "--replace").stdout
    check_answer(cluster.url, "sql", "r16")

    cluster.run("adapter rollback", "sql")
    check_answer(cluster.url, "sql", "r1")
    versions = [(v["version"], v["current"], v["source"]) for v in listed(cluster, "versions", "sql")]
    assert versions == [(1, True, str(LLAMA / "r1")), (2, False, "upload")]
    assert "sql" in cluster.run("adapter list").stdout

    cluster.run("adapter remove", "sql")
    assert "sql" not in [adapter["name"] for adapter in listed(cluster)]
    cluster.run("adapter remove", "sql", status=1)


@pytest.mark.parametrize("command", ["add", "upload"])
def test_a_trainers_output_folder_stands_for_its_last_checkpoint(cluster, tmp_path, command):
    shutil.copytree(LLAMA / "r1", tmp_path / "checkpoint-900")
    shutil.copytree(LLAMA / "r16", tmp_path / "checkpoint-1000")
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('the template above') }}")
    assert "checkpoint-1000" in cluster.run(f"adapter {command}", command, tmp_path).stderr
    check_answer(cluster.url, command, "r16")
    assert "the template above" in cluster.run("generate", "-a", command, "Hello", status=1).stderr
    cluster.run("adapter remove", command)


def test_blend_equals_peft(cluster):
    blend = answers()["blend_ties"]["blend"]
    parts = [f"{name}={weight}" for name, weight in blend["weights"].items()]
    cluster.run("adapter blend", "mix", *parts, "--method", "ties", "--density", blend["density"])
    check_answer(cluster.url, "mix", "blend_ties")


def test_status_shows_where_an_adapter_is(cluster):
    check_answer(cluster.url, "r5")
    node = cluster.nodes()["a"]
    assert "r5" in [adapter["name"] for adapter in node["workers"][0]["adapters"]]
    assert node["pid"] in cluster.processes()
    table = cluster.run("status").stdout
    assert str(node["pid"]) in table and "r5" in table


def test_a_backup_of_a_running_store_serves(cluster, make_cluster):
    restored = make_cluster()
    cluster.run("backup", restored.state_dir / "store")
    check_answer(restored.up().url, "r5")
    assert listed(restored) == listed(cluster)


def test_json_logs_hold_no_prompt(cluster):
    complete(cluster.url, "base", "a private matter")
    lines = [json.loads(line) for line in cluster.log.splitlines()]
    assert {line["node"] for line in lines} == {"head", "a"}
    assert all(line["time"] and line["level"] for line in lines)
    assert "private" not in cluster.log


def test_bench_takes_a_cluster_or_a_url(cluster):
    before = listed(cluster)
    trace = ["--requests", 12, "--input-tokens", "4-20", "--output-tokens", 5, "--round-robin", "--json"]
    report = json.loads(cluster.run("bench", "--random-adapters", 3, "--ranks", "2,8", *trace).stdout)
    assert (report["completed"], report["models_used"], report["output_tokens"]) == (12, 3, 60)
    assert listed(cluster) == before
    assert json.loads(run("bench", cluster.url, "--model", "r5", *trace).stdout)["completed"] == 12
    assert "12 requests failed" in run("bench", cluster.url, "--model", "nobody", *trace, status=1).stderr


def test_check_needs_no_cluster(tmp_path):
    assert "DoRA" in run("adapter", "check", LLAMA / "dora", "--model", MODELS / "llama").stdout
    assert "shape" in run("adapter", "check", LLAMA / "r5", "--model", MODELS / "qwen2", status=1).stderr

    weights = shutil.copytree(LLAMA / "r5", tmp_path / "cut") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert (
        weights.name in run("adapter", "check", weights.parent, "--model", MODELS / "llama", status=1).stderr
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_root_leaves_another_users_cluster_alone(cluster):
    record = cluster.state_dir / "cluster.json"
    os.chown(record, 1, -1)
    try:
        assert "another user" in cluster.run("up", "--detach", status=1).stderr
        assert "another user" in cluster.run("drain", "a", status=1).stderr
    finally:
        os.chown(record, 0, -1)
