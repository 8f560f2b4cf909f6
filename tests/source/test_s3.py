"""s3:// sources, against SeaweedFS, which checks signatures as Amazon does, and against a mock for faults."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path
from urllib.parse import quote

import pytest
from fetching import ADAPTER, PROGRAM, Fetcher
from harness import free_port
from mock_s3 import MockS3
from mock_server import serving
from whole_cluster import FILES, check_served_by_both_workers

KEY, SECRET = "test-key", "test/secret+1"
KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def find_seaweedfs():
    prefix = PROGRAM.parents[1] / "seaweedfs"
    if not (prefix / "bin/weed").exists() and not shutil.which("weed") and shutil.which("micromamba"):
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "seaweedfs"], timeout=600
        )
    return shutil.which("weed", path=prefix / "bin") or shutil.which("weed")


class Bucket:
    def __init__(self, endpoint, scratch):
        self.endpoint = endpoint
        self.body = scratch / "body"

    def put(self, path, content=b""):
        """`path` may hold one of curl's ranges, such as [1-9]."""
        self.body.write_bytes(content)
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{KEY}:{SECRET}"]
        headers = [
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-H",
            "Content-Type: application/octet-stream",
        ]
        upload = ["-X", "PUT", "--data-binary", f"@{self.body}", f"{self.endpoint}/tunes{quote(path, '/[]')}"]
        command = ["curl", "-sf", "--noproxy", "*", "--max-time", "60", *signing, *headers, *upload]
        return subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0

    def put_files(self, prefix, files):
        assert all(self.put(f"/{prefix}/{name}", content) for name, content in files.items())


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    weed = find_seaweedfs()
    if not weed:
        pytest.skip("SeaweedFS is not installed, and micromamba can't install it")
    folder = tmp_path_factory.mktemp("seaweedfs")
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"-{part}.port{kind}" for part in ["master", "volume", "filer", "s3"] for kind in ["", ".grpc"]]
    ports = {flag: free_port() for flag in flags}
    command = [
        weed,
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        f"-dir={folder}",
    ]
    command += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=16"]
    command += ["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"]
    command += [f"{flag}={port}" for flag, port in ports.items()]
    log = folder / "log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env={"HOME": str(folder)}, stdout=output, stderr=output
        )
    try:
        bucket = Bucket(f"http://127.0.0.1:{ports['-s3.port']}", folder)
        deadline = time.monotonic() + 180
        while not bucket.put(""):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.3)
        bucket.put_files("plain", ADAPTER | {"optimizer.pt": b"x"})
        yield bucket
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def fetch(bucket, tmp_path):
    return Fetcher(tmp_path, AWS_ENDPOINT_URL=bucket.endpoint)


def test_a_cluster_serves_an_adapter_from_s3(bucket, tmp_path):
    bucket.put_files("served", FILES)
    check_served_by_both_workers(tmp_path, "s3://tunes/served", AWS_ENDPOINT_URL=bucket.endpoint, **KEYS)


def test_only_the_adapter_is_fetched_and_a_change_is_seen(bucket, fetch):
    prefix = "my tünes/a+b&c=(1)"
    bucket.put_files(prefix, ADAPTER | {"optimizer.pt": b"x"})
    bucket.put_files(prefix + "-neighbour", {"tokenizer.json": b"x"})
    assert fetch.files("adapter", f"s3://tunes/{prefix}", **KEYS) == ADAPTER
    bucket.put_files(prefix, {"adapter_config.json": b"[]"})
    assert fetch.files("adapter", f"s3://tunes/{prefix}/", **KEYS) == ADAPTER | {"adapter_config.json": b"[]"}
    assert "Downloading" not in fetch.progress


def check_objects(call, folder, put="put", size=3 << 20):
    (folder / "in").write_bytes(content := os.urandom(size))
    (folder / "empty").touch()
    name = "a b/ü+&=(1)"
    assert call("exists", name) == "no"
    assert call("get", name, "out").startswith("not_found") and not (folder / "out").exists()
    assert [call(put, name, "in"), call("put", "none", "empty"), call("exists", name)] == [
        "done",
        "done",
        "yes",
    ]
    assert call("get", name, "out") == "done" and (folder / "out").read_bytes() == content
    assert call("get", "none", "out") == "done" and (folder / "out").read_bytes() == b""
    assert sorted(call("list").removesuffix(";").split(";")) == [f"{name}:{size}", "none:0"]
    assert [call("remove", each) for each in (name, name, "none")] == ["done"] * 3
    assert call("list") == ""
    assert call("put", "../x", "in").startswith("invalid")


@pytest.mark.parametrize("put", ["put", "put-parts"])
def test_objects_are_put_got_listed_and_removed(fetch, put):
    with fetch.bucket("s3://tunes/store", **KEYS) as call:
        check_objects(call, fetch.home, put, 11 << 20)
    with fetch.bucket("s3://absent/store", **KEYS | {"AWS_SECRET_ACCESS_KEY": "x"}) as call:
        assert all(
            call(verb, "a", "in").startswith("forbidden") for verb in (put, "get", "exists", "list", "remove")
        )


def test_the_mock_behaves_alike_and_an_outage_is_no_missing_object(tmp_path):
    with MockS3() as s3, Fetcher(tmp_path, **s3.environment).bucket("s3://tunes/store") as call:
        s3.outage = 1
        assert call("put", "first", __file__) == "done"
        assert s3.objects.pop("tunes/store/first") == Path(__file__).read_bytes()
        check_objects(call, tmp_path)
        s3.objects = {f"tunes/store/{number}": b"" for number in range(1001)}
        assert call("list").count(";") == 1001
        s3.outage = 5
        assert call("exists", "1").startswith("unavailable")


def test_a_cached_model_serves_when_its_bucket_does_not(tmp_path):
    with MockS3() as s3, MockS3() as other:
        s3.objects = {"tunes/m/config.json": b"{}", "tunes/m/model.safetensors": b"x"}
        fetch = Fetcher(tmp_path, **s3.environment)
        folder = fetch.folder("model", "s3://tunes/m")
        s3.secrets = other.secrets = {}
        assert fetch.folder("model", "s3://tunes/m/") == folder and "using the cached copy" in fetch.progress
        assert fetch.error("model", "s3://tunes/m", AWS_ENDPOINT_URL=other.url).startswith("forbidden")
        s3.outage = 100
        assert fetch.folder("model", "s3://tunes/m") == folder


def test_listings_go_past_the_first_page(bucket, fetch):
    bucket.put_files("paged", ADAPTER | {"aaa [0001-1010]": b""})
    assert fetch.files("adapter", "s3://tunes/paged", **KEYS) == ADAPTER


def test_profiles_are_read_as_people_save_them(bucket, tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        f"[profile work]\nregion = eu-west-1\nendpoint_url={bucket.endpoint}/\n"
    )
    keys = f"\ufeff[work]\r\nAWS_ACCESS_KEY_ID = {KEY}\r\naws_secret_access_key={SECRET} \r\n"
    keys += "[other]\r\naws_access_key_id=x"
    (tmp_path / ".aws/credentials").write_text(keys, encoding="utf-8")
    fetch = Fetcher(tmp_path, AWS_ENDPOINT_URL_S3=bucket.endpoint)
    assert fetch.files("adapter", "s3://tunes/plain", AWS_PROFILE="work") == ADAPTER
    assert "profile 'absent'" in fetch.error("adapter", "s3://tunes/plain", AWS_PROFILE="absent")


def test_refusals_name_their_cause(fetch):
    assert fetch.error("adapter", "s3://tunes/plain").startswith("forbidden")
    assert "SignatureDoesNotMatch" in fetch.error(
        "adapter", "s3://tunes/plain", **KEYS | {"AWS_SECRET_ACCESS_KEY": "x"}
    )
    assert fetch.error("adapter", "s3://absent/plain", **KEYS).startswith("not_found")
    assert fetch.error("adapter", "s3://tunes/absent", **KEYS).startswith("not_found")
    assert fetch.error("adapter", "s3://tunes/../plain", **KEYS).startswith("invalid")
    assert "limit" in fetch.error("adapter", "s3://tunes/plain", "1000", **KEYS)


def listing(entries):
    contents = "".join(f"<Contents>{entry}</Contents>" for entry in entries)
    return f"<ListBucketResult>{contents}</ListBucketResult>".encode()


def test_throttling_another_region_and_a_session_token(tmp_path):
    throttled = set()
    entries = [
        f"<Key>a/{name}</Key><ETag>&quot;1&#34;</ETag><Size>{len(body)}</Size>"
        for name, body in ADAPTER.items()
    ]

    def answer(exchange):
        if "/eu-north-1/s3/" not in exchange.headers["Authorization"]:
            exchange.reply(301, headers={"x-amz-bucket-region": "eu-north-1"})
        elif exchange.headers["x-amz-security-token"] != "session":
            exchange.reply(403)
        elif exchange.path not in throttled:
            throttled.add(exchange.path)
            exchange.reply(503, b"<Error><Code>SlowDown</Code></Error>")
        elif "list-type" in exchange.path:
            exchange.reply(200, listing(entries))
        else:
            exchange.reply(
                200 if exchange.headers["If-Match"] == '"1"' else 412, ADAPTER[Path(exchange.path).name]
            )

    with serving(answer) as url:
        fetch = Fetcher(tmp_path, AWS_ENDPOINT_URL=url, AWS_SESSION_TOKEN="session", **KEYS)
        assert fetch.files("adapter", "s3://tunes/a") == ADAPTER
    assert len(throttled) == 3


@pytest.fixture
def objects(tmp_path):
    """What a mock bucket holds, and a Fetcher for it. It lists every key, whatever the prefix."""
    held = {}

    def answer(exchange):
        if "list-type" not in exchange.path:
            return exchange.reply(200, held[exchange.path.removeprefix("/tunes/")])
        entries = [f"<Key>{key}</Key><ETag>1</ETag><Size>{len(body)}</Size>" for key, body in held.items()]
        exchange.reply(200, listing(entries))

    with serving(answer) as url:
        yield held, Fetcher(tmp_path, AWS_ENDPOINT_URL=url)


def test_a_listing_can_not_lead_out_of_the_cache(objects):
    held, fetch = objects
    held |= {f"a/checkpoint-1/../../{name}": body for name, body in ADAPTER.items()}
    held |= {"a/config.json": b"{}", "a/model.safetensors.index.json": b'{"weight_map": {"w": "../b/w"}}'}
    assert fetch.error("adapter", "s3://tunes/a").endswith("has no adapter_config.json")
    assert "outside its folder" in fetch.error("model", "s3://tunes/a")


def test_a_config_past_its_limit_is_not_downloaded(objects):
    held, fetch = objects
    held |= {"a/adapter_model.bin": b"x", "a/adapter_config.json": bytes((16 << 20) + 1)}
    assert "adapter_config.json has 16777217 bytes" in fetch.error("adapter", "s3://tunes/a")


def test_adapters_unused_for_a_day_leave_the_cache_and_models_stay(objects):
    held, fetch = objects
    held |= {f"{folder}/{name}": body for folder in ("old", "used", "new") for name, body in ADAPTER.items()}
    held |= {"model/config.json": b"{}", "model/model.safetensors": b"x"}
    old, used = (fetch.folder("adapter", f"s3://tunes/{name}") for name in ("old", "used"))
    model = fetch.folder("model", "s3://tunes/model")

    def pass_hours(hours):
        for path in fetch.home.rglob("*"):
            if not path.is_symlink():
                os.utime(path, (0, path.stat().st_mtime - hours * 3600))

    pass_hours(20)
    fetch.folder("adapter", "s3://tunes/used")
    pass_hours(20)
    assert fetch.files("adapter", "s3://tunes/new") == ADAPTER
    assert not old.exists()
    assert len(list(used.parents[1].glob("blobs/*"))) == 4
    assert (used / "adapter_config.json").exists() and (model / "model.safetensors").exists()
