"""What the tests of the HTTP front share."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from urllib.parse import urlsplit

import openai
import requests
from harness import ADAPTERS, PATIENCE, answers, wait_for

# Tests talk only to their own clusters, whatever proxy the machine has.
os.environ["no_proxy"] = "127.0.0.1,localhost"

SHORT = {"prompt": "The", "max_tokens": 1}
ENDLESS = {"prompt": "The", "max_tokens": 2000, "ignore_eos": True, "temperature": 0, "stream": True}


def case(name, number=0):
    """A prompt, and how PEFT continues it with the adapter `name`."""
    return answers()[name]["cases"][number]


def copy_adapter(name, destination):
    return shutil.copytree(ADAPTERS / "llama" / name, destination)


def openai_client(cluster, key="none"):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=key, max_retries=0, timeout=PATIENCE)


def send(cluster, method, path, key=None, headers=None, **options):
    headers = ({"Authorization": f"Bearer {key}"} if key else {}) | (headers or {})
    return requests.request(method, cluster.url + path, headers=headers, timeout=PATIENCE, **options)


def get(cluster, path, **options):
    return send(cluster, "GET", path, **options)


def post(cluster, path, body, **options):
    return send(cluster, "POST", path, json=body, **options)


def curl(*arguments):
    command = ["curl", "--silent", "--show-error", "--max-time", str(PATIENCE), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def events(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


def raw_post(cluster, path, body, key="none", receive_buffer=None, agent="raw"):
    """Sends a request and returns its socket, unread."""
    connection = socket.socket()
    connection.settimeout(PATIENCE)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", urlsplit(cluster.url).port))
    text = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nUser-Agent: {agent}\r\nAuthorization: Bearer {key}"
    connection.sendall(f"{head}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return connection


def metric(cluster, name, **labels):
    """The sum of the series that have these labels."""
    series = re.findall(rf"^{re.escape(name)}(\{{.*\}})? (\S+)$", get(cluster, "/metrics").text, re.MULTILINE)
    wanted = [f'{label}="{value}"' for label, value in labels.items()]
    return sum(float(value) for found, value in series if all(pair in found for pair in wanted))


def wait_until_idle(cluster):
    def idle():
        return (
            metric(cluster, "troupe_worker_requests") == metric(cluster, "troupe_pool_bytes", use="kv") == 0
        )

    wait_for(idle, "the workers to fall idle")


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def frozen(cluster, node):
    """Stops a node's process for a while, so that requests are sure to wait."""
    return stopped(cluster.nodes()[node]["pid"])
