"""Constraints, tools and thinking in each dialect, on the tiny Llama.

A random model says nothing by itself, so a test that needs certain words gives them as the only choice.
"""

import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import lorax
import openai
import pytest
from harness import MODELS, PATIENCE, adapters, check_answer, head, worker
from http_tools import copy_adapter, events, openai_client, post

KEY = "secret"
HELLO = [{"role": "user", "content": "The troupe"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 6},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "strict": True, "schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("rain", "wind")]
SIGNS = {
    "hermes": "<tool_call>",
    "llama": "ipython",
    "mistral": "[TOOL_CALLS][ARGS]",
    "mistral_list": "[TOOL_CALLS]",
    "qwen": "<tool_call><function=",
    "gemma": "<|tool_call>",
    "harmony": "<|channel|>",
}
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}({{ m.role }}:{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}){% endfor %}"
)
THINKING = "{{ reasoning_effort }}{{ '<think></think>' if enable_thinking is false else '<think>\n' }}"
END_OF_THINKING = 384
CALL = '<tool_call>\n{"name": "rain", "arguments": {"city": "Oslo", "days": 2}}\n</tool_call>'


def saying(text):
    return {"structured_outputs": {"choice": [text]}}


def calling(text):
    """For the adapter "mistral", which could otherwise begin a call of its own."""
    return saying(text) | {"bad_words": ["["]}


def check_fits(text):
    jsonschema.validate(json.loads(text), SCHEMA)


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    own = {name: copy_adapter("r5", folder / name) for name in SIGNS}
    for name, sign in SIGNS.items():
        (own[name] / "chat_template.jinja").write_text(f"{{# {sign} #}}{TEMPLATE}")
    # Its two added tokens are marks, and special, as in the real tokenizers.
    marked = own["marked"] = copy_adapter("few_rows", folder / "marked")
    tokenizer = json.loads((marked / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        if mark := {END_OF_THINKING: "</think>", 385: "[TOOL_CALLS]"}.get(token["id"]):
            token.update(content=mark, special=True)
    (marked / "tokenizer.json").write_text(json.dumps(tokenizer))
    (marked / "tokenizer_config.json").write_text((MODELS / "llama/tokenizer_config.json").read_text())
    (marked / "chat_template.jinja").write_text(TEMPLATE + THINKING)
    return start_module_cluster(adapters=adapters("r5", "grown_tokens") | own, reasoning=True)


@pytest.fixture(scope="module")
def client(cluster):
    with openai_client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def claude(cluster):
    with anthropic.Anthropic(base_url=cluster.url, api_key="none", max_retries=0, timeout=PATIENCE) as client:
        yield client.messages


def chat(client, model="r5", stream=False, **fields):
    fields = {"model": model, "messages": HELLO, "max_tokens": 600, "seed": 1} | fields
    if not stream:
        return client.chat.completions.create(**fields).choices[0]
    with client.chat.completions.stream(**fields) as chunks:
        return chunks.get_final_completion().choices[0]


def test_each_request_of_a_batch_has_its_own_constraint_and_vocabulary(cluster):
    wanted = [
        ({"response_format": FORMAT}, check_fits),
        ({"guided_json": json.dumps(SCHEMA)}, check_fits),
        (
            {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
            r'\{"city": ".*", "days": \d\}',
        ),
        ({"structured_outputs": {"json": SCHEMA, "whitespace_pattern": ""}}, r'\{"city":".*","days":\d\}'),
        ({"structured_outputs": {"regex": r"[a-c]{3}-\d"}}, r"[a-c]{3}-\d"),
        ({"guided_choice": ["yes", "no", " né"]}, "yes|no| né"),
        ({"guided_grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"structured_outputs": {"grammar": 'start: "a" DIGIT\n%import common.DIGIT'}}, r"a\d"),
        (
            {
                "response_format": {
                    "type": "structural_tag",
                    "format": {
                        "type": "tag",
                        "begin": "<a>",
                        "content": {"type": "json_schema", "json_schema": SCHEMA},
                        "end": "</a>",
                    },
                }
            },
            lambda text: check_fits(text.removeprefix("<a>").removesuffix("</a>")),
        ),
    ]

    def ask(model, fields, check):
        reply = post(
            cluster, "/v1/completions", {"model": model, "prompt": "The", "max_tokens": 600, "n": 4} | fields
        )
        assert reply.status_code == 200, reply.text
        for choice in reply.json()["choices"]:
            assert choice["finish_reason"] == "stop"
            check(choice["text"]) if callable(check) else re.fullmatch(
                check, choice["text"], re.DOTALL
            ).group()

    with ThreadPoolExecutor(32) as pool:
        jobs = [pool.submit(ask, model, *each) for model in ("base", "r5", "grown_tokens") for each in wanted]
        check_answer(cluster.url, "r5")
    for job in jobs:
        job.result()


def test_an_adapters_own_tokens_may_be_chosen(cluster):
    body = {"model": "marked", "prompt": "The", "logit_bias": {"385": 100}, "return_token_ids": True}
    (choice,) = post(cluster, "/v1/completions", body | saying("a[TOOL_CALLS]")).json()["choices"]
    assert choice["text"] == "a[TOOL_CALLS]" and 385 in choice["token_ids"]


def test_any_json_object(client):
    closing = client.post("/../tokenize", cast_to=object, body={"prompt": '"}', "add_special_tokens": False})
    choice = chat(
        client,
        response_format={"type": "json_object"},
        logit_bias=dict.fromkeys(map(str, closing["tokens"]), 8),
    )
    assert isinstance(json.loads(choice.message.content), dict)


def test_the_other_dialects(cluster):
    for_lorax = {"type": "json_object", "schema": SCHEMA}
    check_fits(
        lorax.Client(cluster.url, timeout=PATIENCE)
        .generate("The", "r5", response_format=for_lorax)
        .generated_text
    )
    for_tgi = {"inputs": "The", "parameters": {"grammar": {"type": "json", "value": SCHEMA}}}
    check_fits(post(cluster, "/generate", for_tgi).json()["generated_text"])
    settings = {"max_tokens": 600, "structured_outputs": json.dumps({"json": SCHEMA})}
    for_triton = {
        "text_input": "The",
        "exclude_input_in_output": True,
        "sampling_parameters": json.dumps(settings),
    }
    check_fits(post(cluster, "/v2/models/r5/generate", for_triton).json()["text_output"])


@pytest.mark.parametrize(
    "fields, param, cause",
    [
        ({"structured_outputs": {"json": {"uniqueItems": True}}}, "structured_outputs.json", "uniqueItems"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": {"description": "x" * 2**20}}, "guided_json", "bytes"),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_grammar": "root ::= missing"}, None, "missing"),
        ({"guided_grammar": 'start: %json {"not": {}}'}, "guided_grammar", "%json"),
        ({"guided_regex": "a", "response_format": FORMAT}, "guided_regex", "together with response_format"),
        ({"guided_regex": "a", "stop": "a"}, "stop", "guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos", "guided_regex"),
        ({"guided_regex": "a", "allowed_token_ids": [5]}, None, "no token to choose"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "snow"}}},
            "tool_choice",
            "none of",
        ),
        (
            {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"if": {}}}}]},
            "tools",
            "tool f: if",
        ),
        ({"tools": [{"function": {"name": "f", "strict": True}}], "stop": "a"}, "stop", "strict tool"),
        ({"tools": [{"strict": True, "function": {"name": "f"}}]}, "tools[0].strict", "inside function"),
        (
            {"guided_regex": "a", "guided_whitespace_pattern": " "},
            "guided_whitespace_pattern",
            "needs a schema",
        ),
        ({"reasoning_effort": "some"}, "reasoning_effort", "not supported"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_has_its_own_status_even_in_a_stream(cluster, fields, param, cause):
    reply = post(cluster, "/v1/chat/completions", {"model": "r5", "messages": HELLO, "stream": True} | fields)
    # On a busy machine the stream may have opened to keep the client waiting.
    error = (events(reply.text)[0] if reply.text.startswith(": keep-alive") else reply.json())["error"]
    assert (error["code"], error["param"]) == (400, param) and cause in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model", [name for name in SIGNS if name != "harmony"])
def test_a_call_is_forced_in_the_models_own_form(client, model, stream):
    choice = chat(
        client, model, stream, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "wind"}}
    )
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.finish_reason) == ("wind", "tool_calls") and not choice.message.content
    assert bool(re.fullmatch("[0-9a-zA-Z]{9}", call.id)) == model.startswith("mistral")
    check_fits(call.function.arguments)

    (call,) = chat(
        client, model, stream, tools=TOOLS, tool_choice="required", parallel_tool_calls=False
    ).message.tool_calls
    check_fits(call.function.arguments)


def test_harmony_thinks_and_then_calls_or_answers(claude):
    asked = {
        "model": "harmony",
        "messages": HELLO,
        "max_tokens": 900,
        "thinking": {"type": "enabled", "budget_tokens": 4},
    }
    forced = claude.create(
        **asked, tools=[{"name": "rain", "input_schema": SCHEMA}], tool_choice={"type": "any"}
    )
    jsonschema.validate(forced.content[-1].input, SCHEMA)
    check_fits(
        claude.create(**asked, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})
        .content[-1]
        .text
    )


def test_a_strict_call_fits_once_the_model_has_begun_it(client):
    strict = [
        {
            "type": "function",
            "function": {
                "name": "rain",
                "strict": True,
                "parameters": SCHEMA | {"properties": {"city": {"const": "Oslo"}, "days": {"enum": [2]}}},
            },
        }
    ]
    fields = {"tools": strict, "parallel_tool_calls": False, "extra_body": {"enable_thinking": False}}
    (call,) = chat(client, "marked", logit_bias={"385": 100}, **fields).message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo", "days": 2}
    assert chat(client, "marked", logit_bias={"385": -100}, max_tokens=8, **fields).message.tool_calls is None


def test_arguments_stream_as_they_come(client):
    stream = client.chat.completions.create(
        model="mistral",
        messages=HELLO,
        tools=TOOLS[:1],
        stream=True,
        extra_body=calling(f"Wait.\n{CALL}\n{CALL}"),
    )
    deltas = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or []]
    assert len(deltas) > 4 and [each.index for each in deltas if each.id] == [0, 1]
    assert (
        "".join(each.function.arguments for each in deltas if each.index == 1) == '{"city":"Oslo","days":2}'
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_binds_only_what_follows_the_thinking(client, stream):
    numbers = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [[1], [2]]}}}
    fields = {"response_format": numbers, "logit_bias": {str(END_OF_THINKING): 100}}
    message = chat(client, "marked", stream, **fields).message
    assert message.content in ("[1]", "[2]")

    fields["logit_bias"] = {str(END_OF_THINKING): -100}
    cut = chat(client, "marked", max_tokens=9, **fields)
    assert cut.finish_reason == "length" and cut.message.reasoning and not cut.message.content
    assert chat(client, "marked", stream, reasoning_effort="none", **fields).message.content in ("[1]", "[2]")


def test_thinking_is_apart_only_if_that_is_set(client, start_cluster):
    script = saying("<think>Hm.</think>Four.")
    for stream in (False, True):
        message = chat(client, "hermes", stream, extra_body=script).message
        assert (message.reasoning, message.reasoning_content, message.content) == ("Hm.", "Hm.", "Four.")
    with openai_client(start_cluster()) as plain:
        assert chat(plain, "base", extra_body=script).message.content == "<think>Hm.</think>Four."


def prompt_of(cluster, model, **fields):
    tokens = post(cluster, "/tokenize", {"model": model, "messages": HELLO} | fields).json()["tokens"]
    return post(cluster, "/detokenize", {"model": model, "tokens": tokens}).json()["prompt"]


def test_the_template_hears_of_the_effort(cluster):
    assert prompt_of(cluster, "marked", reasoning_effort="high").endswith("high<think>\n")
    assert prompt_of(cluster, "marked", enable_thinking=False).endswith("<think></think>")


def test_what_a_template_ignores_is_told_in_a_header_and_the_log(cluster):
    def warning(model, **fields):
        reply = post(
            cluster, "/v1/chat/completions", {"model": model, "messages": HELLO, "max_tokens": 1} | fields
        )
        return reply.headers.get("X-Troupe-Warning")

    assert "ignores tools" in warning("r5", tools=TOOLS) and "ignores tools" in cluster.log
    assert "ignores reasoning_effort" in warning("r5", reasoning_effort="low")
    assert warning("hermes", tools=TOOLS) is warning("marked", reasoning_effort="low") is None


SCRIPT = calling(f"<think>Hm.</think>Wait.\n{CALL}")


def test_responses(client):
    asked = {
        "model": "mistral",
        "input": "The troupe",
        "tools": [{"type": "function", "name": "rain"}],
        "extra_body": SCRIPT,
    }
    with client.responses.stream(**asked) as stream:
        numbers = [event.sequence_number for event in stream]
        streamed = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    for response in (client.responses.create(**asked), streamed):
        openai.types.responses.Response.model_validate(response.to_dict(warnings=False))
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, response.status) == (
            "Hm.",
            "Wait.",
            "completed",
        )
        assert (call.name, json.loads(call.arguments)["city"]) == ("rain", "Oslo")
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    cut = client.responses.create(
        model="mistral",
        instructions="Go",
        input=[*HELLO, *response.output, result],
        max_output_tokens=1,
        extra_body=SCRIPT,
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    prompt = "(system:Go)(user:The troupe)(assistant:Hm.Wait.Oslo)(tool:dry)"
    same = client.completions.create(model="mistral", prompt=prompt, extra_body={"add_special_tokens": False})
    assert cut.usage.input_tokens == same.usage.prompt_tokens


@pytest.mark.parametrize(
    "route, fields, cause",
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"store": True}, "store"),
        ("responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ("responses", {"input": [{"type": "item_reference", "id": "1"}]}, "item_reference"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        ("messages", {"container": "1"}, "container"),
        ("messages", {"max_tokens": None}, "max_tokens"),
    ],
)
def test_state_and_hosted_tools_are_refused_by_name(cluster, route, fields, cause):
    body = {"input": "The"} if route == "responses" else {"messages": HELLO, "max_tokens": 1}
    reply = post(cluster, f"/v1/{route}", body | fields)
    assert reply.status_code == 400 and cause in reply.json()["error"]["message"]


def test_messages(claude):
    asked = {"model": "mistral", "messages": HELLO, "tools": [{"name": "rain", "input_schema": SCHEMA}]}
    with claude.stream(**asked, max_tokens=10**5, extra_body=SCRIPT) as stream:
        streamed = stream.get_final_message()
    for message in (claude.create(**asked, max_tokens=600, extra_body=SCRIPT), streamed):
        thought, text, call = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert (call.name, call.input) == ("rain", {"city": "Oslo", "days": 2})
        assert message.usage.input_tokens == claude.count_tokens(**asked).input_tokens

    greedy = {"model": "r5", "messages": HELLO, "max_tokens": 12, "extra_body": {"temperature": 0}}
    whole = claude.create(**greedy)
    assert whole.stop_reason == "max_tokens"
    stop = whole.content[0].text[-3:]
    stopped = claude.create(**greedy, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    with pytest.raises(anthropic.NotFoundError):
        claude.create(**greedy | {"model": "missing"})


def test_vllms_fields_hide_thinking_and_limit_it(client):
    hidden = saying("<think>Hm.</think>Four.") | {"include_reasoning": False}
    assert chat(client, "hermes", extra_body=hidden).message.to_dict() == {
        "role": "assistant",
        "content": "Four.",
    }
    endless = {"logit_bias": {str(END_OF_THINKING): -100}, "structured_outputs": {"choice": ["yes"]}}
    message = chat(client, "marked", extra_body=endless | {"thinking_token_budget": 5}).message
    assert 0 < len(message.reasoning) < 60 and message.content == "yes"


def test_thinking_ends_at_its_budget(claude):
    thought, text = claude.create(
        model="marked",
        messages=HELLO,
        max_tokens=600,
        thinking={"type": "enabled", "budget_tokens": 5},
        output_config={"format": {"type": "json_schema", "schema": SCHEMA}},
        extra_body={"logit_bias": {str(END_OF_THINKING): -100}, "seed": 1},
    ).content
    assert 0 < len(thought.thinking) < 60
    check_fits(text.text)


def test_a_failure_in_a_stream_reaches_both_clients(client, claude):
    dead_end = saying("ab") | {"min_tokens": 9}
    with pytest.raises(openai.APIError, match="no token to choose"):
        list(client.responses.create(model="r5", input="The", stream=True, extra_body=dead_end))
    with pytest.raises(anthropic.APIStatusError, match="no token to choose"):
        list(claude.create(model="r5", messages=HELLO, max_tokens=9, stream=True, extra_body=dead_end))


def test_x_api_key(start_cluster):
    cluster = start_cluster(tenants={"team": {"key": KEY}})
    asked = {"model": "base", "messages": HELLO, "max_tokens": 1}
    assert (
        anthropic.Anthropic(base_url=cluster.url, api_key=KEY).messages.create(**asked).usage.output_tokens
        == 1
    )
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=cluster.url, api_key="wrong").messages.create(**asked)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_constrained_stream_outlives_its_worker(start_cluster, shards):
    names = "abcd"[: 2 * shards]
    cluster = start_cluster(
        nodes=[head(), *map(worker, names)], tensor_parallel=shards, adapters=adapters("r5")
    )
    victim = cluster.nodes()["a"]["pid"]
    digit = {"type": "integer", "minimum": 0, "maximum": 9}
    schema = {"type": "array", "items": digit, "minItems": 500, "maxItems": 500}
    body = {"model": "r5", "prompt": "The", "max_tokens": 1900, "n": 24, "stream": True}
    body["structured_outputs"] = {"json": schema, "disable_any_whitespace": True}
    post(cluster, "/v1/completions", body | {"max_tokens": 1})  # so that no worker waits for the adapter
    texts = [""] * body["n"]
    lines = (
        line for line in post(cluster, "/v1/completions", body, stream=True).iter_lines() if b"{" in line
    )
    for number, line in enumerate(lines):
        if number == 8 * body["n"]:
            os.kill(victim, signal.SIGKILL)
        (choice,) = json.loads(line.removeprefix(b"data: "))["choices"]
        texts[choice["index"]] += choice["text"]
    for text in texts:
        jsonschema.validate(json.loads(text), schema)
    assert re.search("resumes after [1-9]", cluster.log)
