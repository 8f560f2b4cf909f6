"""`cluster doctor`. test_hosts.py has it reach other machines."""

import json
import shutil
import socket
import subprocess

import pytest
from etcd_cluster import Etcd
from harness import DEVICE, PATIENCE, PROGRAM, free_port, head, run, worker

EMULATED = PROGRAM.parents[1] / "emulated/lib"


def findings(output):
    found = json.loads(output)["findings"]
    assert all(each["advice"] for each in found if each["verdict"] in ("warning", "failed"))
    return found


def verdicts(found, check):
    return [each["verdict"] for each in found if each["check"] == check]


def test_it_tells_a_port_of_the_cluster_from_one_that_is_taken(make_cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        cluster = make_cluster(
            http=port, nodes=[head(), worker("a", port=port), worker("b", devices="cuda:99")]
        )
        found = findings(cluster.run("doctor", "--json", status=1).stdout)
    problems = [each["text"] for each in found if each["verdict"] == "failed"]
    assert len(problems) == 3  # the third is the GPU
    assert f"http of node head and port of node a are both {port}" in problems
    assert f"http of node head: cannot listen on 127.0.0.1:{port}: Address already in use" in problems

    cluster.edit(nodes=[head(), worker("a")]).up()
    found = findings(cluster.run("doctor", "--json").stdout)
    assert set(verdicts(found, "kernels") + verdicts(found, "shards") + verdicts(found, "ucx")) == {"ok"}
    assert f"this cluster listens on 127.0.0.1:{port}" in found[-1]["text"]


def test_a_member_of_etcd_that_is_away_is_a_warning_while_another_answers(make_cluster, tmp_path):
    with Etcd(tmp_path, tls=True) as etcd:
        away = f"https://127.0.0.1:{free_port()}"
        cluster = make_cluster(etcd=[away, *etcd.urls], etcd_tls=etcd.files)
        found = findings(cluster.run("doctor", "--json").stdout)
    assert verdicts(found, "etcd") == ["warning", "ok"]
    assert away in found[-2]["text"]
    assert verdicts(findings(cluster.run("doctor", "--json", status=1).stdout), "etcd") == ["failed"] * 2


def test_a_broken_ucx_is_a_failure_with_advice():
    lines = run("doctor", status=1, env={"UCX_TLS": "made_up"}).stdout.splitlines()
    failure = next(number for number, line in enumerate(lines) if line.split()[:2] == ["failed", "ucx"])
    assert "Unset any UCX_ variables" in lines[failure + 1]


@pytest.mark.skipif(DEVICE != "cpu" or not EMULATED.exists(), reason="needs the lane emulator's module")
def test_the_gpu_checks_pass_on_the_lane_emulator(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "lib").symlink_to(EMULATED)
    program = shutil.copy(PROGRAM, tmp_path / "bin")
    output = subprocess.check_output([program, "doctor", "--json"], timeout=PATIENCE)
    gpu = [(each["check"], each["verdict"]) for each in findings(output) if "cuda:0" in each["text"]]
    assert gpu == [("kernels", "ok"), ("nccl", "ok")]
