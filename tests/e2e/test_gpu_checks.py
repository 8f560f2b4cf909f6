"""The rules by which scripts/test-gpu runs its checks, and how the benchmark fits a machine."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from harness import ROOT, wait_for

sys.path.append(str(ROOT))
from bench.common.synthetic import write_description  # noqa: E402
from bench.gpu.fit import Room, fit, step_pool_bytes  # noqa: E402
from bench.gpu.scale import FULL  # noqa: E402

GIB = 1 << 30
RUN = """
import json, sys
from pathlib import Path
from gpu_checks import runner

runner.GRACE = 0.1
checks = [runner.Check(about="", **fields) for fields in json.loads(sys.argv[1])]
run = runner.Runner(checks, Path("out"), float(sys.argv[2]))
run.run()
sys.exit(run.status())
"""
# Like a detached cluster: a supervisor in a session of its own, whose parent has gone, restarts its node.
DETACH = """
setsid --fork sh -c 'trap "" INT TERM; echo $$ >> pids; while :; do sleep 600 & echo $! >> pids; wait; done'
until [ "$(cat pids | wc -l)" -ge 2 ]; do sleep 0.01; done
echo "$TMPDIR" > scratch; touch "$TMPDIR/store" ready
"""
HANG = "trap '' INT TERM; echo $$ >> pids; exec sleep 600"


def check(name, script, limit=60, **fields):
    return {"name": name, "command": ["sh", "-c", script], "limit": limit, **fields}


def start(folder, *checks, deadline="inf"):
    command = [sys.executable, "-c", RUN, json.dumps(checks), str(deadline)]
    return subprocess.Popen(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT / "scripts")})


def results(folder, file="out/checks.json"):
    return {row["check"]: (row["result"], row["note"]) for row in json.loads((folder / file).read_text())}


def assert_nothing_is_left(folder):
    pids = (folder / "pids").read_text().split()
    assert len(pids) >= 2
    assert [pid for pid in pids if Path("/proc", pid).exists()] == []
    assert not Path((folder / "scratch").read_text().strip()).exists()


def test_checks_go_on_in_order_past_failures_and_are_written_as_they_end(tmp_path):
    runner = start(
        tmp_path,
        check("right", "echo one"),
        check("wrong", "echo two >&2; exit 3"),
        check("crash", "echo three; kill -KILL $$"),
        {"name": "absent", "command": ["./absent"], "limit": 60},
        check("flood", "head -c 9000000 /dev/zero; echo; echo four"),
        check("watcher", "cp out/checks.json seen.json; echo five"),
        check("last", "echo six"),
    )
    assert runner.wait() == 1
    verdicts = ["passed", "FAILED", "FAILED", "FAILED", "passed"]
    assert [result for result, _ in results(tmp_path).values()] == [*verdicts, "passed", "passed"]
    assert [result for result, _ in results(tmp_path, "seen.json").values()] == [
        *verdicts,
        "cut short",
        "not run",
    ]
    log = (tmp_path / "out/checks.log").read_text()
    assert [line for line in log.splitlines() if line.isalpha()] == "one two three four five six".split()
    assert len(log) < 1 << 20


def test_a_skip_is_never_a_pass(tmp_path):
    (tmp_path / "test_half.py").write_text(
        "import pytest\ndef test_a(): pass\ndef test_b(): pytest.skip('no UCX')"
    )
    runner = start(
        tmp_path,
        check("gate", "true", is_gate=True),
        check(
            "half",
            f"{sys.executable} -m pytest -v -ra test_half.py",
            env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        ),
        check("tool", "false", lacks="no tool"),
        check("gpu", "echo SKIPPED: no GPU; exit 77", is_gate=True),
        check("later", "false"),
    )
    assert runner.wait() == 77
    found = results(tmp_path)
    assert found["half"][0] == "skipped" and found["half"][1].endswith("no UCX; 1 passed")
    assert [found[name] for name in ("tool", "gpu", "later")] == [
        ("skipped", why) for why in ("no tool", "no GPU", "no GPU")
    ]
    assert "1 passed, 0 failed, 4 skipped" in (tmp_path / "out/checks.md").read_text()


@pytest.mark.parametrize("script", ["exit 77", "echo SKIPPED: one of them; exit 1"])
def test_a_failure_is_never_a_skip(tmp_path, script):
    assert start(tmp_path, check("wrong", script)).wait() == 1


@pytest.mark.parametrize(
    "output, status, outcome",
    [
        ("a.py::test_a PASSED [ 50%]", 0, ("cut short", "no time")),
        ("a.py::test_a FAILED [ 50%]", 1, ("FAILED", "it had failed when it was cut short: no time")),
        ("a.cpp:7: FAILED:", 1, ("FAILED", "it had failed when it was cut short: no time")),
    ],
)
def test_the_deadline_names_what_it_had_no_time_for(tmp_path, output, status, outcome):
    checks = [
        check("long", "true", 600),
        check("short", "true", 3),
        check("slow", f"echo '{output}'; {HANG}", 3),
    ]
    assert start(tmp_path, *checks, check("late", "true", 3), deadline=2).wait() == status
    no_time = ("not run", "no time")
    assert results(tmp_path) == {"long": no_time, "short": ("passed", ""), "slow": outcome, "late": no_time}
    left = "long late" if status else "long slow late"
    assert f"Left to run: {left}\n" in (tmp_path / "out/checks.md").read_text()


@pytest.mark.parametrize(
    "ending, limit, outcome", [("", 60, ("passed", "")), (HANG, 2, ("FAILED", "it did not end in 2 s"))]
)
def test_a_check_leaves_no_process_to_the_next(tmp_path, ending, limit, outcome):
    all_gone = "for pid in $(cat pids); do [ ! -e /proc/$pid ] || exit 1; done"
    start(tmp_path, check("cluster", DETACH + ending, limit), check("next", all_gone)).wait()
    assert results(tmp_path) == {"cluster": outcome, "next": ("passed", "")}
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_leaves_the_results_and_no_process(tmp_path, stop):
    runner = start(tmp_path, check("cluster", DETACH + HANG, 600), check("next", "true"))
    wait_for((tmp_path / "ready").exists, "the cluster")
    runner.send_signal(stop)
    assert runner.wait() == 128 + stop
    assert results(tmp_path) == {"cluster": ("cut short", stop.name), "next": ("not run", stop.name)}
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize("gibibytes", [22, 39, 78])  # what cards of 24, 40 and 80 GB have free
def test_the_benchmark_fits_the_card_by_the_engines_own_plan(make_cluster, tmp_path, gibibytes):
    scale = fit(FULL, Room(gibibytes * GIB, 120 * GIB, 50 * GIB, disk_is_ram=False))
    assert (scale == FULL) == (gibibytes == 78)
    for shape, packing, pool_bytes in [
        (scale.shape, None, step_pool_bytes(scale, scale.shape)),
        (scale.served_shape, None, scale.capped_pool_bytes),
        (scale.large_shape, "nf4", scale.large_pool_bytes),
    ]:
        assert shape.layers >= 15
        write_description(tmp_path, shape)
        cluster = make_cluster(model=tmp_path, nodes=None, quantization=packing)
        (card,) = json.loads(cluster.run("plan", "--json", "--gpu-memory", f"{gibibytes}GiB").stdout)[
            "devices"
        ]
        assert card["pool_bytes"] >= pool_bytes


def test_the_benchmark_fits_the_host():
    room = Room(78 * GIB, 16 * GIB, 50 * GIB, disk_is_ram=False)
    scale = fit(FULL, room)
    assert 8 * GIB < 2 * scale.shape.layer_parameters() < 12 * GIB  # the CPU checks the answers
    assert 8 * GIB < scale.host_cache_bytes < 14 * GIB
    assert fit(FULL, replace(room, disk_is_ram=True)).host_cache_bytes < 8 * GIB
    assert fit(FULL, replace(room, disk=4 * GIB)).served_shape.layers == 4
    assert fit(FULL, replace(room, device=4 * GIB)).shape.layers == 0
