"""Changing adapters over HTTP while the cluster serves."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from harness import ADAPTERS, answers, check_answer, complete, head, wait_for, worker
from http_tools import (
    ENDLESS,
    case,
    copy_adapter,
    curl,
    events,
    get,
    metric,
    post,
    raw_post,
    send,
    wait_until_idle,
)

LLAMA = ADAPTERS / "llama"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="module")
def cluster(start_module_cluster, folder):
    nodes = [head(), worker("a"), worker("b", http="127.0.0.1:0")]
    return start_module_cluster(nodes=nodes, adapter_dirs=[LLAMA, folder], limits={"client_timeout": "3s"})


def load(cluster, name, source, **fields):
    return post(cluster, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(source), **fields})


def add(cluster, name, reference):
    reply = post(cluster, "/v1/adapters", {"name": name, "source": str(LLAMA / reference), "replace": True})
    assert reply.status_code == 200, reply.text
    return reply.json()["fingerprint"]


def test_removing_frees_all_that_an_adapter_held(cluster):
    add(cluster, "brief", "r200")
    complete(cluster.url, "brief", case("r200")["prompt"], n=4)
    with post(cluster, "/v1/completions", ENDLESS | {"model": "brief", "n": 4}, stream=True) as reply:
        next(reply.iter_lines())
        assert sum(each["pool"]["adapter_bytes"] for each in cluster.workers()) > 0
        assert send(cluster, "DELETE", "/v1/adapters/brief").status_code == 200

    def held():
        nodes = get(cluster, "/v1/status").json()["nodes"]
        pools = [each["pool"] for node in nodes for each in node["workers"]]
        in_ram = sum(node["host_cache"]["used_bytes"] for node in nodes)
        return in_ram + sum(pool["total_bytes"] - pool["free_bytes"] for pool in pools)

    wait_for(lambda: held() == 0, "pools and caches to empty")


def test_vllms_load_replace_and_unload(cluster):
    assert load(cluster, "sql", LLAMA / "r5").text.startswith("Success")
    check_answer(cluster.urls[1], "sql", "r5")
    taken = load(cluster, "sql", LLAMA / "r16")
    assert taken.status_code == 400 and "load_inplace" in taken.text
    assert load(cluster, "sql", LLAMA / "r16", load_inplace=True).status_code == 200
    check_answer(cluster.urls[1], "sql", "r16")

    unloads = [post(cluster, "/v1/unload_lora_adapter", {"lora_name": name}) for name in ("sql", "sql", "")]
    assert [reply.status_code for reply in unloads] == [200, 404, 400]
    assert post(cluster, "/v1/completions", {"model": "sql", "prompt": "The"}).status_code == 404


def test_a_load_that_fails_says_why_and_changes_nothing(cluster, folder):
    add(cluster, "kept", "r5")
    broken = copy_adapter("r16", folder / "broken")
    weights = broken / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    reply = load(cluster, "kept", broken, load_inplace=True)
    assert reply.status_code == 400 and weights.name in reply.text
    assert post(cluster, "/v1/completions", {"model": "broken", "prompt": "The"}).status_code == 400
    assert load(cluster, "kept", folder / "nothing", load_inplace=True).status_code == 404
    assert load(cluster, "kept", "").status_code == 400
    check_answer(cluster.url, "kept", "r5")


def test_paths_stay_within_adapter_dirs(cluster, folder, tmp_path):
    outside = copy_adapter("r5", tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    (folder / "linked_files").mkdir()
    for file in outside.iterdir():
        (folder / "linked_files" / file.name).symlink_to(file)
    for path in (
        outside,
        folder / ".." / tmp_path.name / "outside",
        folder / "link",
        folder / "linked_files",
    ):
        assert load(cluster, "escape", path).status_code == 403, path
        body = {"inputs": "The", "parameters": {"adapter_id": str(path), "max_new_tokens": 1}}
        assert post(cluster, "/generate", body).status_code == 403, path
    for name in ("link", f"../{tmp_path.name}/outside"):
        assert post(cluster, "/v1/completions", {"model": name, "prompt": "The"}).status_code in (
            400,
            403,
            404,
        )


def test_upload_and_roll_back(cluster):
    def upload(reference):
        files = [word for file in (LLAMA / reference).iterdir() for word in ("-F", f"file=@{file}")]
        return json.loads(
            curl(f"{cluster.urls[1]}/v1/adapters", "-F", "name=team/up", "-F", "replace=true", *files)
        )

    versions = [upload(reference) for reference in ("r5", "r200", "r1")]
    assert [version["version"] for version in versions] == [1, 2, 3]
    check_answer(cluster.url, "team/up", "r1")
    assert (
        send(cluster, "POST", "/v1/adapters/team/up/rollback").json()["fingerprint"]
        == versions[1]["fingerprint"]
    )
    check_answer(cluster.url, "team/up", "r200")
    assert post(cluster, "/v1/adapters/team%2Fup/rollback", {"version": 1}).status_code == 200
    check_answer(cluster.url, "team/up", "r5")
    assert post(cluster, "/v1/adapters/team/up/rollback", {"version": 9}).status_code == 404
    history = get(cluster, "/v1/adapters/team/up").json()
    assert (history["current"], len(history["versions"])) == (1, 3)


def test_a_named_blend_equals_pefts(cluster):
    blend = answers()["blend_ties"]["blend"]
    parts = [{"adapter": name, "weight": weight} for name, weight in blend["weights"].items()]
    body = {"name": "mix", "blend": {"parts": parts, "method": "ties", "density": blend["density"]}}
    assert post(cluster, "/v1/adapters", body).status_code == 200
    check_answer(cluster.url, "mix", "blend_ties")
    assert post(cluster, "/v1/adapters", body).status_code == 409


def test_the_list_comes_in_pages(cluster):
    for name in ("z1", "z2", "z3"):
        add(cluster, name, "r1")
    first = get(cluster, "/v1/adapters?after=z&limit=2").json()
    second = get(cluster, f"/v1/adapters?after={first['next']}&limit=2").json()
    assert [[each["name"] for each in page["adapters"]] for page in (first, second)] == [["z1", "z2"], ["z3"]]
    assert second["next"] is None


def test_a_running_request_keeps_its_version(cluster):
    old = add(cluster, "moving", "r5")
    body = {"model": "moving", "prompt": case("r5")["prompt"], "max_tokens": 8, "temperature": 0}
    post(cluster, "/v1/completions", body)
    with post(cluster, "/v1/completions", ENDLESS | body | {"max_tokens": 1000}, stream=True) as reply:
        add(cluster, "moving", "r16")
        chunks = events(reply.text)
    assert {chunk["system_fingerprint"] for chunk in chunks} == {old}
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks).startswith(case("r5")["completion"])
    check_answer(cluster.url, "moving", "r16")


def test_100_replacements_under_load(cluster):
    # Each version has a prompt whose answer is known. The others leave prefixes that it must not reuse.
    references = ("r5", "r16", "r1")
    fingerprints = [add(cluster, f"fixed-{reference}", reference) for reference in references]
    reference_of = dict(zip(fingerprints, references, strict=True))
    body = {"model": "hot", "prompt": [case(name)["prompt"] for name in references], "max_tokens": 8}
    body |= {"temperature": 0, "n": 2, "logprobs": 0, "return_token_ids": True}

    def ask(url):
        reply = post(SimpleNamespace(url=url), "/v1/completions", body)
        assert reply.status_code == 200, reply.text
        reference = reference_of[reply.json()["system_fingerprint"]]
        first = 2 * references.index(reference)
        for choice in reply.json()["choices"][first : first + 2]:
            assert choice["token_ids"] == case(reference)["tokens"]
            expected = pytest.approx(case(reference)["logprobs"], abs=answers()[reference]["tolerance"])
            assert choice["logprobs"]["token_logprobs"] == expected
        return reference

    done = threading.Event()

    def keep_asking(url):
        seen = set()
        while not done.is_set():
            seen.add(ask(url))
        return seen

    add(cluster, "hot", references[-1])
    with ThreadPoolExecutor() as pool:
        load_threads = [pool.submit(keep_asking, url) for url in cluster.urls * 2]
        try:
            for turn in range(100):
                add(cluster, "hot", references[turn % 3])
                assert ask(cluster.urls[turn % 2]) == references[turn % 3]
        finally:
            done.set()
    assert set().union(*(thread.result() for thread in load_threads)) == set(references)


def test_a_vanished_client_is_cancelled(cluster):
    wait_until_idle(cluster)
    completed = sum(each["completed"] for each in cluster.workers())
    left = metric(cluster, "troupe_http_requests_total", status="499")
    with raw_post(cluster, "/v1/completions", ENDLESS | {"stream": False, "n": 128}):
        wait_for(lambda: any(each["running"] for each in cluster.workers()), "the request to run")
    wait_until_idle(cluster)
    assert sum(each["completed"] for each in cluster.workers()) < completed + 128
    assert metric(cluster, "troupe_http_requests_total", status="499") == left + 1


def test_a_client_that_stops_reading_is_dropped(cluster):
    # The echoes overfill the sockets' buffers, yet reach no limit of the front's but its timeout.
    body = ENDLESS | {"prompt": [5] * 200, "max_tokens": 1, "n": 128, "echo": True, "logprobs": 20}
    body |= {"return_tokens_as_token_ids": True}
    with raw_post(cluster, "/v1/completions", body, receive_buffer=4096) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: metric(cluster, "troupe_http_connections") == 1, "only the scrape to be connected")
        received = connection.makefile("rb").read()
    assert b"token_id:5" in received
    assert b'"error"' not in received and b"[DONE]" not in received
    wait_until_idle(cluster)


def test_a_subfolder_is_found_before_the_hub_is_asked(cluster, folder):
    copy_adapter("r5", folder / "org/repo")
    check_answer(cluster.url, "org/repo", "r5")
