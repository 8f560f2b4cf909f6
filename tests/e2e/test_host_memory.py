"""What a node holds of adapters stays within its host_cache, as the system counts it."""

import json
import re
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import requests
from harness import ADAPTERS, PATIENCE, adapters, check_answer, head, worker

MIB = 1 << 20
RANK = 2048
ADAPTER_BYTES = 3200 * RANK * 2  # 12.5 MiB, both as stored and as packed
POOL_BYTES = 16 * MIB  # holds one, so the others wait in RAM for its pages
SLACK_BYTES = 8 * MIB  # for threads, connections and a step's buffers; less than one more adapter


def write_padded_adapters(folder, count, rank=RANK):
    """Different adapters that all answer as r16 does, since their other ranks are zeros."""
    data = (ADAPTERS / "llama/r16/adapter_model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    header = json.loads(data[8:start])
    del header["__metadata__"]
    body = bytearray()
    for key, entry in header.items():
        matrix = np.frombuffer(data[start:][slice(*entry["data_offsets"])], np.uint16).reshape(entry["shape"])
        zeros = [(0, rank - 16), (0, 0)]
        matrix = np.pad(matrix, zeros if "lora_A" in key else zeros[::-1])
        entry.update(shape=matrix.shape, data_offsets=[len(body), len(body) + matrix.nbytes])
        body += matrix.tobytes()
    assert len(body) == ADAPTER_BYTES * rank // RANK
    text = json.dumps(header).encode()

    config = json.loads((ADAPTERS / "llama/r16/adapter_config.json").read_text())
    config |= {"r": rank, "lora_alpha": config["lora_alpha"] * rank // 16}
    paths = {f"padded{number}": folder / f"padded{number}" for number in range(count)}
    for name, path in paths.items():
        path.mkdir()
        (path / "adapter_config.json").write_text(json.dumps(config | {"revision": name}))
        (path / "adapter_model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)
    return paths


@pytest.fixture(scope="module")
def padded(tmp_path_factory):
    return write_padded_adapters(tmp_path_factory.mktemp("padded"), 6)


def memory_of(pid, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize("budget", [56 * MIB, MIB], ids=["two fetches fit", "none fits"])
def test_large_adapters_that_come_at_once_stay_within_the_host_cache(start_cluster, padded, budget):
    cluster = start_cluster(
        nodes=[head(), worker("a", devices=["cpu"], pool=POOL_BYTES, host_cache=budget)],
        adapters=padded | adapters("r1", "r5", "dora", "own_head"),
    )
    pid = cluster.nodes()["a"]["pid"]
    check_answer(cluster.url, "r1")
    before = memory_of(pid, "VmRSS")

    references = dict.fromkeys(padded, "r16") | {name: name for name in ("r5", "dora", "own_head")}
    with ThreadPoolExecutor(len(references)) as clients:
        list(clients.map(lambda name: check_answer(cluster.url, name, references[name]), references))

    growth = memory_of(pid, "VmHWM") - before
    print(f"the worker grew by {growth / MIB:.1f} MiB")
    assert growth <= max(budget, 2 * ADAPTER_BYTES) + POOL_BYTES + SLACK_BYTES
    assert cluster.nodes()["a"]["host_cache"]["failed_fetches"] == 0


def test_the_head_imports_takes_and_sends_an_adapter_without_holding_it(start_cluster, tmp_path):
    imported, uploaded = write_padded_adapters(tmp_path, 2, rank=16384).values()  # 100 MiB each
    cluster = start_cluster(nodes=[head(), worker("a", devices=["cpu"], pool=128 * MIB)])
    pid = cluster.nodes()["head"]["pid"]

    def add_and_use():
        cluster.run("adapter add", "imported", imported)
        files = [("files", (path.name, path.read_bytes())) for path in uploaded.iterdir()]
        reply = requests.post(
            f"{cluster.url}/v1/adapters", {"name": "uploaded"}, files=files, timeout=PATIENCE
        )
        assert reply.status_code == 200, reply.text
        for name in ("imported", "uploaded"):
            check_answer(cluster.url, name, "r16")

    # Pages of mapped files don't count, since the system can drop them.
    before = peak = memory_of(pid, "RssAnon")
    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(add_and_use)
        while not work.done():
            peak = max(peak, memory_of(pid, "RssAnon"))
            time.sleep(0.002)
    work.result()
    assert peak - before < 64 * MIB
    assert not list(tmp_path.rglob("spool-*"))


def test_a_group_frees_each_adapter_for_the_next(start_cluster):
    names = ["r5", "r16", "dora", "own_head", "grown_tokens"]
    cluster = start_cluster(
        tensor_parallel=2,
        nodes=[worker(name, devices=["cpu"], host_cache=1024) for name in "ab"],
        adapters=adapters(*names),
    )
    with ThreadPoolExecutor(len(names)) as clients:
        list(clients.map(lambda name: check_answer(cluster.url, name), names))
