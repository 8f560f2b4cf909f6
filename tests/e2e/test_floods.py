"""One tenant's flood, and what is left for another. Order and memory are checked here, and time in bench/."""

import contextlib
import re
import resource
import select
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness import ADAPTERS, PATIENCE, adapters, wait_for
from http_tools import ENDLESS, SHORT, copy_adapter, frozen, get, metric, post, raw_post, wait_until_idle

TENANTS = {name: {"key": name} for name in "ab"} | {"ops": {"key": "ops", "admin": True}}


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    folder = tmp_path_factory.mktemp("adapters")
    for number in range(600):
        copy_adapter("r1", folder / f"a-{number}")
    copy_adapter("r5", folder / "b-0")
    return start_module_cluster(tenants=TENANTS, adapter_dirs=[folder, ADAPTERS], adapters=adapters("r16"))


@contextlib.contextmanager
def connections(count, connect):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(connect(number)) for number in range(count)]


def connect_to(cluster):
    return socket.create_connection(("127.0.0.1", urlsplit(cluster.url).port), PATIENCE)


def answered(sockets):
    """The first line of each reply that has arrived."""
    poll = select.poll()
    for each in sockets:
        poll.register(each, select.POLLIN)
    ready = {descriptor for descriptor, _ in poll.poll(0)}
    return [each.recv(12, socket.MSG_PEEK).decode() for each in sockets if each.fileno() in ready]


@contextlib.contextmanager
def growth_within(cluster, mebibytes):
    process = Path(f"/proc/{cluster.nodes()['head']['pid']}")

    def peak():
        return int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]) / 1024

    (process / "clear_refs").write_text("5")
    before = peak()
    yield
    print(f"the head grew by {peak() - before:.0f} MiB")
    assert peak() - before < mebibytes


def test_a_request_has_one_matcher_for_its_stop_strings(cluster):
    stops = [f"{number:04}" * 256 for number in range(64)]
    body = SHORT | {"n": 128, "stop": stops}
    with (
        growth_within(cluster, 200),
        connections(32, lambda _: raw_post(cluster, "/v1/completions", body, "a")) as flood,
    ):
        assert {each.recv(12) for each in flood} == {b"HTTP/1.1 200"}


def test_long_prompts_take_turns_at_the_tokenizers_and_are_dropped_with_their_client(cluster):
    process = Path(f"/proc/{cluster.nodes()['head']['pid']}/stat")

    def ticks():
        return sum(map(int, process.read_text().rpartition(")")[2].split()[11:13]))

    body = {"prompt": "The troupe, " * 21_000}
    before = ticks()
    for _ in range(20):
        assert post(cluster, "/tokenize", body, key="a").status_code == 200
    ticks_for_all, before = (ticks() - before) * 30, ticks()

    with connections(600, lambda _: raw_post(cluster, "/tokenize", body, "a")) as flood:
        assert post(cluster, "/v1/completions", SHORT | {"prompt": [5, 6, 7]}, key="b").status_code == 200
        assert post(cluster, "/v1/completions", SHORT, key="b").status_code == 200
        assert answered(flood).count("HTTP/1.1 200") < 300
    wait_for(lambda: post(cluster, "/tokenize", body, key="a").status_code == 200)  # the last in its line
    assert ticks() - before < 0.75 * ticks_for_all


def test_imports_take_turns(cluster):
    def first_use(name, key):
        return raw_post(cluster, "/v1/completions", SHORT | {"model": name}, key)

    replace = {"name": "r16", "source": str(ADAPTERS / "llama/r5"), "replace": True}
    with contextlib.ExitStack() as stack:
        with frozen(cluster, "head"):  # so that they arrive together, and B's last
            flood = stack.enter_context(connections(600, lambda number: first_use(f"a-{number}", "a")))
            flood.append(stack.enter_context(first_use("b-0", "b")))
            flood.append(stack.enter_context(raw_post(cluster, "/v1/adapters", replace, "ops")))
        assert {each.recv(12) for each in flood} == {b"HTTP/1.1 200"}
    order = [line["who"] for line in reversed(get(cluster, "/v1/audit?limit=602", key="ops").json()["data"])]
    print(order.index("b"), order.index("ops"))
    assert order.count("a") == 600 and order.index("b") < 400 and order.index("ops") < 400


def test_the_tenant_that_fills_the_fronts_memory_is_the_one_refused(cluster):
    size = 16 << 20

    def unfinished(_):
        connection = connect_to(cluster)
        head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer a\r\nContent-Length: {size}\r\n\r\n"
        with contextlib.suppress(ConnectionError):
            connection.sendall(head.encode() + b" " * (size - 1))
        return connection

    def is_refused():
        # While the front still reads the flood, the refusal may fall on that, which then leaves room.
        for place, connection in enumerate(flood):
            if answered([connection]):
                flood[place] = later.enter_context(unfinished(place))
        return post(cluster, "/v1/completions", SHORT | {"pad": " " * (1 << 20)}, key="a").status_code == 429

    with connections(128, unfinished) as flood, contextlib.ExitStack() as later:
        wait_for(is_refused)
        padded = '{"prompt": "The", "max_tokens": 1}' + " " * (8 << 20)
        assert send_text(cluster, padded, "b").status_code == 200
        wait_for(lambda: "HTTP/1.1 429" in answered(flood))


def send_text(cluster, text, key):
    return post(cluster, "/v1/completions", None, key=key, data=text)


def test_idle_connections_make_way(cluster):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 10_000:
        pytest.skip("this user may not open 10,000 files")
    with connections(8300, lambda _: connect_to(cluster)):
        assert get(cluster, "/v2/health/live").status_code == 200
        assert post(cluster, "/v1/completions", SHORT, key="b").status_code == 200
        wait_for(lambda: 8000 < metric(cluster, "troupe_http_connections") < 8300)
    wait_until_idle(cluster)


def test_a_tenant_that_holds_every_connection_is_the_one_refused(start_cluster):
    cluster = start_cluster(tenants={key: {"key": key} for key in "ab"}, limits={"connections": 2})
    with connections(2, lambda _: raw_post(cluster, "/v1/completions", ENDLESS | {"n": 64}, "a")):
        wait_for(lambda: metric(cluster, "troupe_worker_requests") == 128)
        reply = post(cluster, "/v1/completions", SHORT, key="a")
        assert reply.status_code == 503 and "limits.connections" in reply.text
        assert get(cluster, "/v1/models", key="b").status_code == 200


def test_lists_of_100000_names_cost_what_they_return(start_cluster):
    tenants = TENANTS | {"one": {"key": "one", "adapters": ["name-77777"]}}
    cluster = start_cluster(tenants=tenants, adapters=adapters("r1"))
    cluster.down()
    with contextlib.closing(sqlite3.connect(cluster.state_dir / "store/catalogue.sqlite")) as store, store:
        names = [(f"name-{number}",) for number in range(100_000)]
        copy = "SELECT ?, 1, content, source, bytes, created, '', 1 FROM versions WHERE name = 'r1'"
        store.executemany(f"INSERT INTO versions {copy}", names)
        store.executemany("INSERT INTO names VALUES (?, 1)", names)
    cluster.up()

    def bytes_read():
        return int(Path(f"/proc/{cluster.nodes()['head']['pid']}/io").read_text().split()[1])

    before = bytes_read()
    page = get(cluster, "/v1/adapters?limit=1", key="one").json()
    assert [each["name"] for each in page["adapters"]] == ["name-77777"]
    assert [each["id"] for each in get(cluster, "/v1/models", key="one").json()["data"]] == [
        "base",
        "name-77777",
    ]
    assert bytes_read() - before < 1 << 20  # of a catalogue of 20 MiB

    with growth_within(cluster, 400), ThreadPoolExecutor(16) as pool:
        counts = pool.map(lambda _: get(cluster, "/v1/models", key="a").content.count(b'"name-'), range(16))
        assert len(set(counts)) == 1
    assert len(get(cluster, "/v1/models", key="a").json()["data"]) == 100_002
