"""The hub client, against a mock that answers as Hugging Face's hub does."""

import contextlib
import hashlib
import json
import os
import signal
import time
from urllib.parse import unquote

import pytest
from fetching import ADAPTER, Fetcher
from harness import MODELS, Cluster, check_answer, open_url, run
from mock_server import serving
from whole_cluster import FILES, check_served_by_both_workers

WEIGHTS = ADAPTER["adapter_model.safetensors"]
TEXT = {"config.json": b"{ }", "tokenizer.json": b"[]"}
MODEL = TEXT | {"model.safetensors": WEIGHTS}
CACHE_AT_HOME = dict.fromkeys(["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"], "")
CLUTTER = {"README.md": b"x", "optimizer.pt": b"x", "onnx/model.onnx": b"x", "consolidated.safetensors": b"x"}


class Hub:
    """Serves acme/tune. Large files come from a storage server, whose `faults` are used up in turn."""

    def __init__(self):
        self.commits = {}
        self.revisions = {}
        self.token = None
        self.outage = 0
        self.refusals = []  # (status, headers), used up in turn
        self.asked = []
        self.faults = []
        self.downloads = []

    def push(self, files, revision="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit

    def answer(self, exchange):
        self.asked.append(exchange.path)
        if self.refusals:
            status, headers = self.refusals.pop(0)
            return exchange.reply(status, headers=headers)
        if self.outage:
            self.outage -= 1
            return exchange.reply(503)
        if self.token and exchange.headers["Authorization"] != f"Bearer {self.token}":
            return exchange.reply(401, headers={"X-Error-Code": "GatedRepo"})
        match [unquote(part) for part in exchange.path.split("/")[1:]]:
            case ["api", "models", "acme", "tune", "revision", revision] if revision in self.revisions:
                commit = self.revisions[revision]
                siblings = [{"rfilename": name} for name in self.commits[commit]]
                exchange.reply(200, json.dumps({"sha": commit, "siblings": siblings}).encode())
            case ["api", "models", "acme", "tune", "revision", _]:
                exchange.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
            case ["acme", "tune", "resolve", commit, *path]:
                content = self.commits[commit]["/".join(path)]
                if content != WEIGHTS:
                    return exchange.reply(307, headers={"Location": "/small" + exchange.path})
                linked = {
                    "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"',
                    "X-Linked-Size": len(content),
                }
                exchange.reply(302, headers={"Location": self.storage_url, **linked})
            case ["small", "acme", "tune", "resolve", commit, *path]:
                content = self.commits[commit]["/".join(path)]
                exchange.reply(200, content, {"ETag": f'W/"{hashlib.sha1(content).hexdigest()}"'})
            case _:
                exchange.reply(401)

    def answer_storage(self, exchange):
        if "Authorization" in exchange.headers:
            return exchange.reply(400)
        self.downloads.append(exchange.headers["Range"])
        fault = self.faults.pop(0) if self.faults else None
        start = 0 if fault == "no ranges" else int(exchange.headers.get("Range", "bytes=0-")[6:-1])
        body = WEIGHTS[start:]
        headers = {
            "Content-Length": len(body),
            "Content-Range": f"bytes {start}-{len(WEIGHTS) - 1}/{len(WEIGHTS)}",
        }
        body = {"cut": body[:1000], "stall": body[:1000], "corrupt": body[::-1]}.get(fault, body)
        exchange.reply(206 if start else 200, body, headers)
        if fault == "stall":
            exchange.rfile.read()


@pytest.fixture
def hub():
    hub = Hub()
    with serving(hub.answer) as hub.url, serving(hub.answer_storage) as hub.storage_url:
        yield hub


@pytest.fixture
def fetch(hub, tmp_path):
    return Fetcher(tmp_path, HF_ENDPOINT=hub.url)


def test_a_cluster_fetches_an_adapter_once(hub, tmp_path):
    hub.push({f"sql/{name}": content for name, content in FILES.items()}, "v3")
    paths = []

    def answer(exchange):
        if exchange.command == "GET" and exchange.path.startswith("/small/"):
            paths.append(exchange.path)
        hub.answer(exchange)

    with serving(answer) as url:
        check_served_by_both_workers(tmp_path, "hf://acme/tune/sql@v3", HF_ENDPOINT=url)
    assert sum(path.endswith(".safetensors") for path in paths) == 1


def test_a_model_lands_in_the_standard_cache(hub, fetch):
    commit = hub.push(MODEL | CLUTTER)
    assert fetch.files("text", "acme/tune") == TEXT
    assert fetch.files("model", "acme/tune") == MODEL
    assert "model.safetensors: 100%" in fetch.progress

    repo = fetch.home / ".cache/huggingface/hub/models--acme--tune"
    assert fetch.folder("model", "acme/tune") == repo / "snapshots" / commit
    assert (repo / "refs/main").read_text() == commit
    link = repo / "snapshots" / commit / "model.safetensors"
    assert str(link.readlink()) == "../../blobs/" + hashlib.sha256(WEIGHTS).hexdigest()
    assert len(hub.downloads) == 1


def test_variables_move_the_cache(hub, fetch):
    hub.push(MODEL)
    assert fetch.folder("text", "acme/tune", HF_HOME="~/my hüb").is_relative_to(fetch.home / "my hüb/hub")
    assert fetch.folder("text", "acme/tune", HF_HUB_CACHE="here").is_relative_to(fetch.home / "here")


def test_shards_are_those_that_the_index_names(hub, fetch):
    index = json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}).encode()
    files = TEXT | {
        "model.safetensors.index.json": index,
        "one.safetensors": WEIGHTS,
        "two.safetensors": b"2",
    }
    hub.push(files | CLUTTER)
    assert fetch.files("model", "acme/tune") == files

    hub.push(TEXT | {"model.safetensors.index.json": b'{"weight_map": {"a": "../../outside"}}'})
    assert "outside its folder" in fetch.error("model", "acme/tune")


def test_adapters_by_subfolder_revision_and_checkpoint(hub, fetch):
    hub.push({f"my run/{name}": content for name, content in (ADAPTER | CLUTTER).items()}, "refs/pr/1")
    assert fetch.files("adapter", "hf://acme/tune/my run@refs/pr/1") == ADAPTER
    assert "name a subfolder, such as my run" in fetch.error("adapter", "hf://acme/tune@refs/pr/1")

    hub.push(
        {f"checkpoint-{step}/{name}": content for name, content in ADAPTER.items() for step in [90, 100]}
    )
    assert fetch.folder("adapter", "hf://acme/tune").name == "checkpoint-100"
    assert len(hub.downloads) == 1


def test_the_checkpoint_that_is_taken_is_named(hub, fetch):
    hub.push({f"checkpoint-7/{name}": content for name, content in FILES.items()})
    environment = fetch.environment | CACHE_AT_HOME | {"HF_HUB_OFFLINE": "0"}
    for source, named in {"hf://acme/tune": True, "hf://acme/tune/checkpoint-7": False}.items():
        summary = run("adapter", "check", source, "--model", MODELS / "llama", env=environment).stdout
        assert ("taken from checkpoint-7" in summary) == named


def test_a_moved_branch_is_followed(hub, fetch):
    old = hub.push(ADAPTER)
    fetch.folder("adapter", "hf://acme/tune")
    hub.push(ADAPTER | {"adapter_config.json": b"new"})
    assert fetch.files("adapter", "hf://acme/tune")["adapter_config.json"] == b"new"
    assert fetch.files("adapter", f"hf://acme/tune@{old}") == ADAPTER


def test_the_cache_serves_without_the_hub(hub, fetch):
    hub.push(MODEL)
    assert "not in the cache" in fetch.error("text", "acme/tune", HF_HUB_OFFLINE="1")
    fetch.folder("text", "acme/tune")
    assert "model.safetensors" in fetch.error("model", "acme/tune", HF_HUB_OFFLINE="1")
    fetch.folder("model", "acme/tune")
    hub.outage = 100
    assert fetch.files("model", "acme/tune", HF_HUB_OFFLINE="True") == MODEL
    assert hub.outage == 100
    assert fetch.files("model", "acme/tune") == MODEL


@pytest.mark.parametrize(
    "refusal", [(401, {}), (401, {"X-Error-Code": "RepoNotFound"}), (403, {}), (429, {"Retry-After": 300})]
)
def test_the_cache_serves_when_the_hub_refuses(hub, fetch, refusal):
    hub.push(MODEL)
    fetch.folder("model", "acme/tune")
    hub.refusals = [refusal]
    assert fetch.files("model", "acme/tune", HF_TOKEN="expired") == MODEL
    assert "using the cached copy" in fetch.progress


def test_a_rate_limit_is_waited_out(hub, fetch):
    hub.push(MODEL)
    hub.refusals = [(429, {"RateLimit": '"pages";r=7;t=900, "api";r=0;t=1'})]
    assert fetch.files("model", "acme/tune") == MODEL
    assert "asks for a pause of 2 s" in fetch.progress


def test_a_client_is_told_of_an_outage_and_a_mistyped_name_is_looked_up_once(hub, tmp_path):
    hub.push(FILES)
    environment = CACHE_AT_HOME | {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_ENDPOINT": hub.url}
    with contextlib.closing(Cluster(tmp_path, environment)) as cluster:
        cluster.up()

        def status(model):
            with open_url(f"{cluster.url}/v1/completions", {"model": model, "prompt": "a"}) as reply:
                return reply.status

        assert [status("acme/tuen") for _ in range(10)] == [404] * 10
        assert len(hub.asked) == 1
        for refusals in [(429, {"RateLimit": '"api";r=0;t=55'})], [(200, {})], [(400, {})]:
            hub.refusals = refusals
            assert status("acme/tune") == 503
        check_answer(cluster.url, "acme/tune", "r5")


@pytest.mark.parametrize(
    ("address", "mark"),
    [
        ("acme/tune/sql@v3", "v3:sql"),
        ("acme/tune@v3/sql", "v3:sql"),
        ("models/acme/tune@v3/sql/", "v3:sql"),
        ("models/acme/tune", "main:"),
        ("acme/tune@refs/pr/1", "refs/pr/1:"),
        ("acme/tune@refs/pr/1/sql", "refs/pr/1:sql"),
        ("acme/tune@team/new", "team/new:"),
        ("acme/tune@team%2Fnew/sql", "team/new:sql"),
        ("acme/tune/sql@team/new", "team/new:sql"),
    ],
)
def test_addresses_in_our_spelling_and_the_hubs(hub, fetch, address, mark):
    for revision in "main", "v3", "refs/pr/1", "team/new":
        files = ADAPTER | {f"sql/{name}": content for name, content in ADAPTER.items()}
        marks = {"adapter_config.json": f"{revision}:", "sql/adapter_config.json": f"{revision}:sql"}
        hub.push(files | {name: text.encode() for name, text in marks.items()}, revision)
    for offline in "01":
        files = fetch.folder("adapter", f"hf://{address}", HF_HUB_OFFLINE=offline)
        assert (files / "adapter_config.json").read_text() == mark


def test_cached_models_are_listed_removed_and_pruned(hub, fetch):
    def cache(*words, status=0):
        return run("cache", *words, status=status, env=fetch.environment | CACHE_AT_HOME)

    def listed():
        return {row["source"]: row for row in json.loads(cache("list", "--json").stdout)}

    assert listed() == {}
    hub.push(MODEL, "old")
    hub.push(MODEL | {"config.json": b"{}"})
    hub.push({file.name: file.read_bytes() for file in (MODELS / "llama").iterdir()}, "llama")
    old, new = fetch.folder("model", "acme/tune@old"), fetch.folder("model", "acme/tune")
    assert listed()["hf://acme/tune@old"]["bytes"] == sum(map(len, MODEL.values()))
    assert "hf://acme/tune@main" in cache("list").stdout

    assert "would remove" in cache("remove", "acme/tune@old", "--dry-run").stdout and old.exists()
    assert "not cached" in cache("remove", "acme/tun", status=1).stderr
    cache("remove", "acme/tune@old")
    assert not old.exists() and (new / "model.safetensors").read_bytes() == WEIGHTS
    assert len(list(new.parents[1].glob("blobs/*"))) == len(MODEL)

    environment = fetch.environment | CACHE_AT_HOME | {"HF_HUB_OFFLINE": "0"}
    with contextlib.closing(Cluster(fetch.home, environment, model="acme/tune@llama")) as cluster:
        cluster.up()
        assert "in use" in cache("remove", "acme/tune", status=1).stderr
        assert "removed" not in cache("prune", "--unused-for", "30d").stdout
        for path in new.parents[1].rglob("*"):
            os.utime(path, (time.time() - 31 * 86400,) * 2)
        cache("prune", "--unused-for", "30d")
        assert list(listed()) == ["hf://acme/tune@llama"]
    cache("remove", "hf://acme/tune")
    assert not new.parents[1].exists()


@pytest.mark.parametrize(
    ("faults", "ranges"),
    [
        (["cut"] * 6, [None] + [f"bytes={kilobytes}000-" for kilobytes in range(1, 7)]),
        (["cut", "no ranges"], [None, "bytes=1000-"]),
        (["corrupt"], [None, None]),
    ],
)
def test_downloads_resume_and_are_checked(hub, fetch, faults, ranges):
    hub.push(ADAPTER)
    hub.outage, hub.faults = 1, faults
    assert fetch.files("adapter", "hf://acme/tune") == ADAPTER
    assert hub.downloads == ranges


def test_a_file_that_stays_corrupt_is_never_used(hub, fetch):
    hub.push(ADAPTER)
    hub.faults = ["corrupt"] * 2
    assert "checksum" in fetch.error("adapter", "hf://acme/tune")


def test_a_cancelled_download_is_taken_up_by_the_next_process(hub, fetch):
    hub.push(ADAPTER)
    hub.faults = ["stall"]
    process = fetch.start("adapter", "hf://acme/tune")
    assert "Downloading" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert "cancelled" in process.communicate(timeout=60)[0]
    assert fetch.files("adapter", "hf://acme/tune") == ADAPTER
    assert hub.downloads[1].startswith("bytes=")


def test_processes_share_one_download(hub, fetch):
    hub.push(MODEL)
    hub.faults = ["cut"]
    processes = [fetch.start("model", "acme/tune") for _ in range(6)]
    assert len({process.communicate(timeout=60)[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0] * 6
    assert hub.downloads == [None, "bytes=1000-"]


def test_the_token_goes_to_the_hub_and_not_to_storage(hub, fetch):
    hub.push(ADAPTER)
    hub.token = "test-token"
    assert fetch.error("adapter", "hf://acme/tune").startswith("forbidden")
    assert fetch.files("adapter", "hf://acme/tune", HF_TOKEN="test-token") == ADAPTER
    (fetch.home / ".cache/huggingface/token").write_text("test-token\r\n")
    assert fetch.files("adapter", "hf://acme/tune") == ADAPTER


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model", "acme/other"], "not_found: the hub has no acme/other"),
        (["model", "acme/tune"], "not_found: acme/tune has no config.json"),
        (["model", "./models/absent"], "not_found: the model folder ./models/absent"),
        (["adapter", "hf://acme/tune@v9"], "not_found: the hub doesn't have the revision v9"),
        (["adapter", "hf://acme/tune/../other"], "invalid: 'acme/tune/../other' is not a hub address"),
        (["adapter", "hf://acme/tune@../../x"], "invalid: 'acme/tune@../../x' is not a hub address"),
        (["adapter", "hf://datasets/acme/tune"], "invalid: 'datasets/acme/tune' is among the hub's datasets"),
        (["adapter", "gs://acme/tune"], "invalid: cannot read gs://acme/tune"),
        (["adapter", "hf://acme/tune", "1000"], "invalid: adapter_model.safetensors has 256000 bytes"),
    ],
)
def test_errors_name_their_cause(hub, fetch, words, message):
    hub.push(ADAPTER)
    assert fetch.error(*words).startswith(message)
    assert not hub.downloads


def test_a_folder_is_used_as_it_is(fetch):
    assert fetch.folder("model", str(fetch.home)) == fetch.home
