"""Odd and oversized requests get a clear refusal, and other users' streams go on."""

import contextlib
import json
import socket
import struct
from urllib.parse import urlsplit

import pytest
from harness import PATIENCE, adapters, check_answer
from http_tools import ENDLESS, case, events, get, post, send, wait_until_idle

MIB = 2**20
CHAT = {"messages": [{"role": "user", "content": "The"}]}
MANY_KEYS = {str(number): None for number in range(1025)}


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    return start_module_cluster(adapters=adapters("r5"))


def connect(cluster, sent):
    connection = socket.create_connection(("127.0.0.1", urlsplit(cluster.url).port), PATIENCE)
    connection.sendall(sent)
    return connection


def request(body, header=""):
    return f"POST /v1/completions HTTP/1.1\r\n{header}Content-Length: {len(body)}\r\n\r\n".encode() + body


@pytest.mark.parametrize(
    "path, body, cause",
    [
        ("/v1/completions", lambda: {"prompt": "The"} | MANY_KEYS, "at most 1024 keys"),
        ("/v1/completions", lambda: {"prompt": "The", "logit_bias": MANY_KEYS}, "logit_bias may have"),
        ("/v1/completions", lambda: {"prompt": "The", "logit_bias": {"0" * MIB: 101}}, "from -100 to 100"),
        ("/v1/completions", lambda: {"prompt": "The", "stop": "x" * 1025}, "at most 1024 bytes"),
        ("/v1/completions", lambda: {"prompt": " " * MIB, "echo": True, "n": 65}, "echo would repeat"),
        ("/v1/completions", lambda: {"prompt": ["a"] * 1024, "stop": ["x" * 1000] * 9}, "8192 bytes in all"),
        ("/v1/chat/completions", lambda: {"messages": CHAT["messages"] * 16385}, "at most 16384 items"),
        ("/v2/models/base/generate", lambda: {"text_input": " " * MIB, "n": 65}, "n would repeat"),
        ("/v2/models/base/generate", lambda: {"text_input": "The", "parameters": MANY_KEYS}, "1024 keys"),
        (
            "/generate",
            lambda: {"inputs": "a", "parameters": {"merged_adapters": {"ids": ["r5"] * 17}}},
            "16 items",
        ),
        ("/tokenize", lambda: {"prompt": " " * MIB, "return_token_strs": True}, "return_token_strs needs"),
        ("/detokenize", lambda: {"tokens": [5] * (MIB + 1)}, "at most 1048576 items"),
        ("/v1/load_lora_adapter", lambda: {"lora_name": "a", "lora_path": "/" * 4097}, "at most 4096 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_named_in_a_short_reply(cluster, path, body, cause):
    reply = post(cluster, path, body())
    assert reply.status_code in (400, 422)
    assert cause in reply.text and len(reply.text) < 1000


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_request_and_its_long_reply_keep_their_order(cluster, stream):
    # Both are long enough to be handled off the connection's thread.
    body = {"prompt": [5] * 200, "n": 4, "max_tokens": 20, "echo": True, "logprobs": 20, "temperature": 0}
    body |= {"user": "x" * MIB, "ignore_eos": True, "return_tokens_as_token_ids": True, "stream": stream}
    reply = post(cluster, "/v1/completions", body)
    tokens = {}
    for part in events(reply.text) if stream else [reply.json()]:
        for choice in part["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice["logprobs"]["tokens"])
    assert [(each[:200], len(each)) for each in tokens.values()] == [(["token_id:5"] * 200, 220)] * 4


def test_a_stream_goes_on_among_odd_requests(cluster):
    body = ENDLESS | {
        "model": "r5",
        "prompt": case("r5")["prompt"],
        "max_tokens": 1000,
        "return_token_ids": True,
    }
    short = json.dumps({"prompt": "The", "max_tokens": 1}).encode()
    long = json.dumps(ENDLESS | {"n": 8, "user": "x" * MIB}).encode()
    with contextlib.ExitStack() as stack:
        stream = stack.enter_context(post(cluster, "/v1/completions", body, stream=True))
        for unfinished in (b"", b"POST /v1/comp", request(long)[:-1]):
            stack.enter_context(connect(cluster, unfinished))
        for vanishing in (request(long), request(long)[:100], request(short) * 50):
            with connect(cluster, vanishing) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # a reset

        odd = [b'{"prompt": "\xff"}', b"[" * MIB, b'{"\\ud800": 1}', short]
        with connect(
            cluster, b"".join(map(request, odd)) + request(short, "Connection: close\r\n")
        ) as connection:
            replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
        assert [int(reply[:3]) for reply in replies] == [400, 400, 400, 200, 200]
        assert get(cluster, "/v1/models/%ff%00").json()["error"]["code"] in (400, 404)
        assert send(cluster, "POST", "/generate", data=b" " * (17 * MIB)).status_code == 413

        tokens = [token for event in events(stream.text) for token in event["choices"][0]["token_ids"]]
        assert (tokens[:8], len(tokens)) == (case("r5")["tokens"], 1000)
    wait_until_idle(cluster)
    check_answer(cluster.url, "r5")
