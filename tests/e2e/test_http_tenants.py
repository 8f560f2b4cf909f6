"""Keys, rights, rate limits, fair shares and HTTPS."""

import contextlib
import re
import socket
import subprocess
from pathlib import Path

import openai
import pytest
from harness import ADAPTERS, adapters, open_url, wait_for
from http_tools import ENDLESS, SHORT, case, get, metric, openai_client, post, raw_post, send, wait_until_idle
from namespaces import own_network, why_unavailable

TENANTS = {
    "ops": {"key": "ops-key", "admin": True},
    "acme": {"key": "acme-key", "adapters": ["r1*"]},
    "slow": {"key": "slow-key", "requests_per_minute": 0.01},
    "flood": {"key": "flood-key"},
}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(
        tenants=TENANTS,
        adapters=adapters("r1", "r5", "r16"),
        adapter_dirs=[ADAPTERS / "llama"],
        allowed_origins=["https://app.example"],
        max_running=8,
    )


def test_all_but_probes_need_a_key(cluster):
    for path, operations in get(cluster, "/openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            for key in (None, "wrong"):
                status = send(cluster, method, path.replace("{", "").replace("}", ""), key=key).status_code
                assert (status == 401) == ("security" not in operation), (method, path)
    with pytest.raises(openai.AuthenticationError):
        openai_client(cluster, "wrong").models.list()
    assert not any(tenant["key"] in cluster.log for tenant in TENANTS.values())


def test_a_key_sees_and_uses_only_its_adapters(cluster):
    assert post(cluster, "/v1/completions", SHORT | {"model": "r5"}, key="ops-key").status_code == 200
    for model in ("base", "r16"):
        assert post(cluster, "/v1/completions", SHORT | {"model": model}, key="acme-key").status_code == 200
    assert [model.id for model in openai_client(cluster, "acme-key").models.list()] == ["base", "r1", "r16"]
    for path in ("/v1/adapters", "/v1/status"):
        assert '"r5"' in get(cluster, path, key="ops-key").text
        assert '"r5"' not in get(cluster, path, key="acme-key").text

    merged = {"merged_adapters": {"ids": ["r1", "r5"], "weights": [1, 1]}}
    for path, body in [
        ("/v1/completions", SHORT | {"model": "r5"}),
        ("/v1/completions", SHORT | {"model": "missing"}),
        ("/v1/completions", SHORT | {"model": "r1/../r5"}),
        ("/v1/chat/completions", {"model": "r5", "messages": [{"role": "user", "content": "The"}]}),
        ("/tokenize", {"model": "r5", "prompt": "The"}),
        ("/detokenize", {"model": "r5", "tokens": [5]}),
        ("/generate", {"inputs": "The", "parameters": {"adapter_id": str(ADAPTERS / "llama/r5")}}),
        ("/generate", {"inputs": "The", "parameters": merged}),
        ("/v2/models/base/generate", {"text_input": "The", "parameters": {"lora_name": "r5"}}),
    ]:
        assert post(cluster, path, body, key="acme-key").status_code == 403, (path, body)
    for path in ("/v1/models/r5", "/v1/adapters/r5"):
        assert get(cluster, path, key="acme-key").status_code == 403


def test_only_an_admin_changes_adapters(cluster):
    source = str(ADAPTERS / "llama/r5")
    for method, path, body in [
        ("POST", "/v1/load_lora_adapter", {"lora_name": "r1-new", "lora_path": source}),
        ("POST", "/v1/adapters", {"name": "r1-new", "source": str(ADAPTERS / "llama/r1"), "replace": True}),
        ("POST", "/v1/adapters/r1-new/rollback", {}),
        ("DELETE", "/v1/adapters/r1-new", None),
    ]:
        statuses = [
            send(cluster, method, path, key=key, json=body).status_code for key in ("acme-key", "ops-key")
        ]
        assert statuses == [403, 200], path
    assert post(cluster, "/v1/unload_lora_adapter", {"lora_name": "r1"}, key="acme-key").status_code == 403


def test_a_rate_limit_holds_one_key_back(cluster):
    assert post(cluster, "/v1/completions", SHORT, key="slow-key").status_code == 200
    reply = post(cluster, "/generate", {"inputs": "The"}, key="slow-key")
    assert (reply.status_code, reply.json()["error_type"]) == (429, "overloaded")
    assert 0 < int(reply.headers["Retry-After"]) <= 6000
    assert post(cluster, "/v1/completions", SHORT, key="acme-key").status_code == 200


def test_tenants_share_no_cached_prompts(cluster):
    def cached_tokens(key):
        reply = post(cluster, "/v1/completions", SHORT | {"prompt": case("base")["prompt"]}, key=key)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached_tokens(key) for key in ("acme-key", "acme-key", "ops-key")] == [0, 48, 0]


def test_only_listed_origins_may_read_replies(cluster):
    for origin, allowed in (("https://app.example", "https://app.example"), ("https://other.example", None)):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
        reply = send(cluster, "OPTIONS", "/v1/completions", headers=headers)
        assert reply.headers.get("Access-Control-Allow-Origin") == allowed


def test_1000_open_streams_neither_swell_the_front_nor_hold_up_another_tenant(cluster):
    status = Path(f"/proc/{cluster.nodes()['head']['pid']}/status")

    def resident_kib():
        return int(re.search(r"VmRSS:\s+(\d+)", status.read_text())[1])

    def has_had_a_token(connection):
        return b"data:" in connection.recv(1 << 16, socket.MSG_PEEK)

    before = resident_kib()
    with contextlib.ExitStack() as stack:
        body = ENDLESS | {"model": "r5"}
        flood = [
            stack.enter_context(raw_post(cluster, "/v1/completions", body, "flood-key")) for _ in range(1000)
        ]
        wait_for(
            lambda: not has_had_a_token(flood[-1]) and metric(cluster, "vllm:num_requests_waiting") > 800
        )

        request = {"model": "r16", "prompt": case("r16")["prompt"], "max_tokens": 8, "temperature": 0}
        reply = post(cluster, "/v1/completions", request, key="acme-key")
        assert reply.json()["choices"][0]["text"] == case("r16")["completion"]
        served_first = sum(map(has_had_a_token, flood))
        growth = resident_kib() - before
        print(f"{served_first} streams had a token first; the front grew by {growth} KiB")
        assert served_first < 300
        assert metric(cluster, "troupe_http_connections") > 700
        assert growth < 100 * 1024
    wait_until_idle(cluster)
    assert metric(cluster, "vllm:request_success_total", finished_reason="abort") > 700


def test_https(make_cluster, tmp_path):
    def make_certificate(name):
        files = {"certificate": tmp_path / f"{name}.pem", "key": tmp_path / f"{name}.key"}
        command = (
            "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
        )
        subprocess.run([*command.split(), "-out", files["certificate"], "-keyout", files["key"]], check=True)
        return files

    ours, other = make_certificate("ours"), make_certificate("other")
    cluster = make_cluster(https=ours | {"key": other["key"]})
    assert "other.key is not the unencrypted PEM key" in cluster.run("up", "--detach", status=1).stderr

    cluster.edit(https=ours).up()
    assert cluster.url.startswith("https://")
    body = {"prompt": case("base")["text"], "max_tokens": 8, "temperature": 0}
    reply = post(cluster, "/v1/completions", body, verify=ours["certificate"])
    assert reply.json()["choices"][0]["text"] == case("base")["completion"]
    stream = post(cluster, "/v1/completions", body | {"stream": True}, verify=ours["certificate"])
    assert stream.text.endswith("data: [DONE]\n\n")

    pid = cluster.nodes()["head"]["pid"]
    for part, file in other.items():
        file.replace(ours[part])  # a renewal, in place
    cluster.up()
    assert post(cluster, "/v1/completions", body, verify=ours["certificate"]).ok
    assert cluster.nodes()["head"]["pid"] == pid


def test_beyond_loopback_with_no_key_only_local_callers_change_adapters(make_cluster):
    if reason := why_unavailable():
        pytest.skip(reason)
    with (
        own_network(),
        contextlib.closing(make_cluster(http="0.0.0.0:8000", adapters=adapters("r5"))) as cluster,
    ):
        assert "open to the network with no API key" in cluster.up().log

        def status(host, path, body):
            with open_url(f"http://{host}:8000{path}", body) as reply:
                return reply.status

        assert status("10.77.0.254", "/v1/completions", SHORT) == 200
        assert status("10.77.0.254", "/v1/unload_lora_adapter", {"lora_name": "r5"}) == 403
        assert status("127.0.0.1", "/v1/unload_lora_adapter", {"lora_name": "r5"}) == 200
