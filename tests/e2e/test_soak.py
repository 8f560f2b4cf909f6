"""Rounds of adapters that come, change and go, and of clients that vanish, after which nothing has grown.

TROUPE_SOAK_SECONDS makes it last. Memory is judged only over 20 rounds or more, as caches first have to fill.
"""

import itertools
import json
import os
import re
import shutil
import socket
import statistics
import struct
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from harness import ADAPTERS, PROGRAM, check_answer, head, open_url, wait_for, worker

serials = itertools.count(1)


def new_content(reference, folder):
    """An adapter that answers like `reference`, but has a hash of its own: its last bits hold a serial."""
    shutil.copytree(ADAPTERS / "llama" / reference, folder, dirs_exist_ok=True)
    file = folder / "adapter_model.safetensors"
    data = bytearray(file.read_bytes())
    serial = next(serials)
    for bit in range(24):
        data[-4 * (bit + 1)] ^= serial >> bit & 1
    file.write_bytes(data)
    return folder


def post(url, route, **body):
    with open_url(url + route, body) as reply:
        assert reply.status == 200, reply.read()


def vanish(url, model, when):
    body = {"model": model, "prompt": [1, 2, 3], "max_tokens": 1500, "ignore_eos": True, "n": 4}
    text = json.dumps(body | {"stream": when != "waiting"})
    request = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(text)}\r\n"
    request += f"Content-Type: application/json\r\n\r\n{text}"
    with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=120) as client:
        client.sendall(request[: -10 if when == "sending" else None].encode())
        if when in ("streaming", "by a reset"):
            assert client.recv(12) == b"HTTP/1.1 200"
        if when == "by a reset":
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def kill_an_actor_client(cluster, model):
    flags = ["--adapter", model, "--raw", "--max-tokens", "1500", "--temperature", "1"]
    with subprocess.Popen([PROGRAM, "generate", cluster.file, *flags, "a"], stdout=subprocess.PIPE) as client:
        client.stdout.read(1)
        client.kill()


def life_of_an_adapter(cluster, lane):
    url = cluster.urls[lane % 2]
    name = f"tune-{next(serials)}"
    for reference in ["r5", "r16"]:
        folder = new_content(reference, cluster.folder / f"sources/{lane}")
        post(url, "/v1/load_lora_adapter", lora_name=name, lora_path=str(folder), load_inplace=True)
        check_answer(url, name, reference)
        for when in ["sending", "waiting", "streaming", "by a reset"]:
            vanish(url, name, when)
    if lane == 0:
        kill_an_actor_client(cluster, name)
    check_answer(url, "base")
    post(url, "/v1/unload_lora_adapter", lora_name=name)


def holds_nothing(cluster):
    nodes = cluster.nodes().values()
    for pool in (each["pool"] for node in nodes for each in node["workers"]):
        assert sum(pool[f"{use}_bytes"] for use in ["free", "kv", "cached", "adapter"]) == pool["total_bytes"]
        if pool["kv_bytes"] or pool["adapter_bytes"]:
            return False
    stored = list(cluster.state_dir.glob("store/content/*/*"))
    return not stored and not any(node["open_requests"] or node["host_cache"]["used_bytes"] for node in nodes)


def usage(pids):
    """Of all the processes together."""

    def total(field):
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(int(re.search(rf"{field}:\s*(\d+)", text)[1]) for text in texts)

    descriptors = sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids)
    return {"KiB": total("RssAnon"), "descriptors": descriptors, "threads": total("Threads")}


def test_nothing_grows_while_adapters_and_clients_come_and_go(make_cluster):
    seconds = float(os.environ.get("TROUPE_SOAK_SECONDS", "0"))
    nodes = [head(), worker("a", pool="2MiB", http="127.0.0.1:0"), worker("b", pool="2MiB")]
    cluster = make_cluster(nodes=nodes, adapter_dirs=["sources"], env={"TROUPE_DIRECT_TRANSFERS": "1"})
    (cluster.folder / "sources").mkdir()
    pids = cluster.up().processes()

    rounds = []
    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(4) as pool:
        while len(rounds) < 3 or time.monotonic() < deadline:
            for _ in range(10 if seconds else 1):
                list(pool.map(lambda lane: life_of_an_adapter(cluster, lane), range(4)))
            wait_for(lambda: holds_nothing(cluster), "empty pools, caches and store")
            rounds.append(usage(pids))
            print(f"round {len(rounds)}, {next(serials) // 3} adapters: {rounds[-1]}")

    assert cluster.processes() == pids
    early = rounds[: len(rounds) // 2 + 1]
    for kind in ["descriptors", "threads"]:
        wait_for(lambda kind=kind: usage(pids)[kind] <= max(each[kind] for each in early), f"no more {kind}")
    if len(rounds) >= 20:
        quarter = len(rounds) // 4
        second, last = (
            statistics.median(each["KiB"] for each in part)
            for part in [rounds[quarter : 2 * quarter], rounds[-quarter:]]
        )
        assert last <= 1.03 * second
