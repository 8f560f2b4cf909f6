"""The OpenAI and vLLM dialects, through the real `openai` package."""

import json

import openai
import pytest
from harness import MODELS, adapters, answers
from http_tools import case, copy_adapter, get, openai_client, post, send

# The package marks /v1/completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QWEN_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
LLAMA_CALL = '{"name": "weather", "parameters": {"city": "Zürich"}}'
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{{ mood }}"
    "{% for m in messages %}({{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.arguments.city }}{% endfor %}){% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
HELLO = [{"role": "user", "content": "The troupe\ncame"}]


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    # A random model calls no tools, so this adapter has tokens 384 and 385 that each spell a whole call.
    caller = copy_adapter("few_rows", tmp_path_factory.mktemp("adapters") / "caller")
    tokenizer = json.loads((caller / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        if call := {384: QWEN_CALL, 385: LLAMA_CALL}.get(token["id"]):
            token.update(content=call, special=False)
    (caller / "tokenizer.json").write_text(json.dumps(tokenizer))
    (caller / "tokenizer_config.json").write_text((MODELS / "llama/tokenizer_config.json").read_text())
    (caller / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    return start_module_cluster(adapters=adapters("r5", "r16") | {"caller": caller}, limits={"body": "1MiB"})


@pytest.fixture(scope="module")
def client(cluster):
    with openai_client(cluster) as client:
        yield client


def greedy(client, model="r5", **fields):
    defaults = {"prompt": case(model)["text"], "max_tokens": 8, "temperature": 0}
    return client.completions.create(model=model, **defaults | fields)


def chat(client, **fields):
    defaults = {"model": "r5", "messages": HELLO, "max_tokens": 8, "temperature": 0}
    return client.chat.completions.create(**defaults | fields)


@pytest.mark.parametrize("model", ["base", "r5", "r16"])
def test_a_completion_equals_pefts(client, model):
    expected = case(model)
    reply = greedy(client, model, logprobs=3, extra_body={"return_token_ids": True})
    choice = reply.choices[0]
    assert (choice.text, choice.token_ids) == (expected["completion"], expected["tokens"])
    assert choice.finish_reason == "length"
    for top, logprobs in zip(choice.logprobs.top_logprobs, expected["top_logprobs"], strict=True):
        assert list(top.values())[:2] == pytest.approx(logprobs[:2], abs=answers()[model]["tolerance"])
    assert (reply.model, reply.usage.total_tokens) == (model, len(expected["prompt"]) + 8)


@pytest.mark.parametrize("form", ["text", "prompt"])
@pytest.mark.parametrize("max_tokens", [0, 8])
def test_echo_scores_the_prompt_even_when_it_is_cached(client, form, max_tokens):
    expected = case("r5")
    greedy(client)
    choice = greedy(client, prompt=expected[form], echo=True, logprobs=0, max_tokens=max_tokens).choices[0]
    assert choice.text == expected["text"] + (expected["completion"] if max_tokens else "")
    scores = choice.logprobs
    logprobs = expected["prompt_logprobs"] + expected["logprobs"][:max_tokens]
    assert scores.token_logprobs[0] is None
    assert scores.token_logprobs[1:] == pytest.approx(logprobs, abs=answers()["r5"]["tolerance"])
    assert all(choice.text.startswith(*pair) for pair in zip(scores.tokens, scores.text_offset, strict=True))


def test_a_stream_carries_the_same_answer_and_ends_with_usage(client):
    whole = greedy(client)
    options = {"stream_options": {"include_usage": True}, "extra_body": {"return_token_ids": True}}
    *chunks, last = greedy(client, stream=True, echo=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == case("r5")["text"] + whole.choices[0].text
    assert [id for chunk in chunks for id in chunk.choices[0].token_ids] == case("r5")["tokens"]
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {chunk.system_fingerprint for chunk in chunks} == {whole.system_fingerprint}
    assert (last.choices, last.usage.completion_tokens) == ([], 8)
    assert last.usage.prompt_tokens_details.cached_tokens == 48


def test_several_prompts_times_n(client):
    cases = [case("r5", 0), case("r5", 1)]
    reply = greedy(client, prompt=[each["prompt"] for each in cases], n=2)
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (index, cases[index // 2]["completion"]) for index in range(4)
    ]
    assert reply.usage.prompt_tokens == sum(len(each["prompt"]) for each in cases)
    assert reply.usage.completion_tokens == 32


def test_a_seed_repeats_a_sample(client):
    def sample(seed):
        return [choice.text for choice in greedy(client, temperature=2, n=3, seed=seed).choices]

    assert sample(7) == sample(7) != sample(-7)
    assert len(set(sample(7))) == 3


def test_stops_and_biases(client):
    expected = case("r5")
    stop = expected["completion"][5:10]
    choice = greedy(client, stop=["never", stop]).choices[0]
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (
        expected["completion"][:5],
        "stop",
        stop,
    )
    assert greedy(client, extra_body={"stop_token_ids": expected["tokens"][:1]}).usage.completion_tokens == 1
    assert greedy(client, logit_bias={"0": 100}).choices[0].finish_reason == "stop"
    assert greedy(client, logit_bias={"0": 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 8


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_a_filter_at_its_narrowest_is_greedy(client, narrowing):
    assert greedy(client, temperature=3, extra_body=narrowing).choices[0].text == case("r5")["completion"]


@pytest.mark.parametrize("penalty", ["repetition_penalty", "frequency_penalty", "presence_penalty"])
def test_a_penalty_breaks_a_repetition(client, penalty):
    looping = case("r5", 1)
    assert (
        greedy(client, prompt=looping["text"], extra_body={penalty: 2}).choices[0].text
        != looping["completion"]
    )


def test_chat_is_a_completion_of_the_template(client):
    rendered = "<|im_start|>user\nThe troupe\ncame<|im_end|>\n<|im_start|>assistant\n"
    expected = greedy(client, prompt=rendered).choices[0].text
    parts = [{"type": "text", "text": "The troupe"}, {"type": "text", "text": "came"}]
    choice = chat(
        client, messages=[{"role": "user", "content": parts}], logprobs=True, top_logprobs=2
    ).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    scores = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in scores).decode(errors="replace") == expected
    assert all(
        len(token.top_logprobs) == 2 and token.top_logprobs[0].token == token.token for token in scores
    )

    with client.chat.completions.stream(
        model="r5", messages=HELLO, temperature=0, n=2, stop=expected[-3:]
    ) as stream:
        messages = [choice.message for choice in stream.get_final_completion().choices]
    before_stop = expected[: expected.index(expected[-3:])]
    assert [(message.role, message.content) for message in messages] == [("assistant", before_stop)] * 2


def test_the_client_gathers_streamed_choices_whichever_is_ready_first(client):
    request = {"model": "r5", "messages": HELLO, "max_tokens": 8, "temperature": 1, "n": 16, "seed": 1}
    whole = [choice.message.content for choice in chat(client, **request).choices]
    for _ in range(30):  # the choices race
        with client.chat.completions.stream(**request) as stream:
            with pytest.raises(openai.LengthFinishReasonError):
                stream.get_final_completion()
            gathered = stream.current_completion_snapshot.choices
        assert [(choice.index, choice.message.content) for choice in gathered] == list(enumerate(whole))


@pytest.mark.parametrize("token", [384, 385], ids=["qwen", "llama3"])
def test_tool_calls(client, cluster, token):
    request = {"model": "caller", "messages": HELLO, "tools": TOOLS, "logit_bias": {str(token): 100}}
    request["extra_body"] = {"stop_token_ids": [token], "include_stop_str_in_output": True}
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = chat(client, **request).choices[0]
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Zürich"})
        assert choice.finish_reason == "tool_calls" and not choice.message.content
    assert chat(client, **request, tool_choice="none").choices[0].message.content in (QWEN_CALL, LLAMA_CALL)

    messages = [
        *HELLO,
        whole.message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "rain"},
    ]
    extra = {"return_token_ids": True, "chat_template_kwargs": {"mood": "calm"}}
    ids = chat(client, model="caller", messages=messages, tools=TOOLS, extra_body=extra).prompt_token_ids
    prompt = post(cluster, "/detokenize", {"model": "caller", "tokens": ids}).json()["prompt"]
    assert prompt == "[weather]calm(user:The troupe\ncame)(assistant:Zürich)(tool:rain)"


def test_models(client):
    base, *others = client.models.list()
    assert (base.id, base.parent, base.max_model_len) == ("base", None, 2048)
    assert [(model.id, model.parent) for model in others] == [
        (name, "base") for name in ("caller", "r16", "r5")
    ]
    assert client.models.retrieve("r5").root == adapters("r5")["r5"]


def test_tokenize(cluster):
    reply = post(
        cluster, "/tokenize", {"model": "r5", "prompt": case("r5")["text"], "return_token_strs": True}
    ).json()
    assert (reply["tokens"], "".join(reply["token_strs"])) == (case("r5")["prompt"], case("r5")["text"])
    assert post(cluster, "/tokenize", {"messages": HELLO}).json()["tokens"][0] == 1


@pytest.mark.parametrize("name", ["missing", "nobody/missing"])
@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_a_404(client, name, stream):
    with pytest.raises(openai.NotFoundError) as raised:
        client.completions.create(model=name, prompt="The", stream=stream)
    assert raised.value.body | {"message": ""} == {
        "message": "",
        "type": "NotFoundError",
        "param": "model",
        "code": 404,
    }


def test_fields_that_ask_for_nothing_pass(client):
    neutral = {"best_of": 1, "min_tokens": 0, "use_beam_search": False, "top_k": -1, "guided_json": None}
    neutral |= {
        "response_format": {"type": "text"},
        "user": "someone",
        "logit_bias": {},
        "length_penalty": 1.0,
    }
    assert greedy(client, extra_body=neutral).choices[0].text == case("r5")["completion"]
    assert chat(client, tools=[], store=False, extra_body=neutral).usage.completion_tokens == 8


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    "route, field, value",
    [
        ("completions", "prompt", 5),
        ("completions", "prompt", []),
        ("completions", "prompt", [1, "two"]),
        ("completions", "prompt", [5, 384]),
        ("completions", "prompt", [5, -1]),
        ("completions", "prompt", [[5], [2**40]]),
        ("completions", "prompt", ["fine", [5] * 3000]),
        ("completions", "prompt", ["too many"] * 1025),
        ("completions", "model", ["r5"]),
        ("completions", "max_tokens", 0),
        ("completions", "max_tokens", 1.5),
        ("completions", "max_tokens", 5000),
        ("completions", "temperature", -1),
        ("completions", "temperature", "0.5"),
        ("completions", "top_p", 0),
        ("completions", "n", 129),
        ("completions", "logprobs", 101),
        ("completions", "seed", 2**64),
        ("completions", "stop", [1]),
        ("completions", "stop", ["end"] * 65),
        ("completions", "model", "long" * 2000),
        ("completions", "stop_token_ids", [10**6]),
        ("completions", "logit_bias", {"384": 1}),
        ("completions", "logit_bias", {"the": 1}),
        ("completions", "logit_bias", {"5": 101}),
        ("completions", "stream", "yes"),
        ("completions", "best_of", 2),
        ("completions", "suffix", "end"),
        ("completions", "guided_regex", "a(?=b)"),
        ("chat/completions", "response_format", {"type": "yaml"}),
        ("chat/completions", "tool_choice", "required"),
        ("chat/completions", "top_logprobs", 2),
        ("chat/completions", "messages", []),
        ("chat/completions", "messages", ["hello"]),
        ("chat/completions", "messages", [{"content": "no role"}]),
        ("chat/completions", "messages", [{"role": "user", "content": [IMAGE]}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(cluster, route, field, value):
    body = {"prompt": "The"} if route == "completions" else {"messages": HELLO}
    reply = post(cluster, f"/v1/{route}", {"model": "r5", "stream": True, **body, field: value})
    assert reply.status_code == 400, reply.text
    assert reply.json()["error"]["param"].startswith(field)


@pytest.mark.parametrize(
    "body, status, cause",
    [
        (b'{"prompt": ', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "The", "temperature": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "object"),
        (b"[" * 100_000, 400, "nests deeper"),
        (b" " * 2**21, 413, "limits.body"),
        (iter([b" " * 2**19] * 4), 413, "limits.body"),
    ],
    ids=["cut", "not UTF-8", "NaN", "list", "deep", "long", "long in chunks"],
)
def test_a_bad_body_is_refused(cluster, body, status, cause):
    reply = send(cluster, "POST", "/v1/completions", data=body)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_unknown_routes_and_methods(cluster):
    assert get(cluster, "/v1/embeddings%ff").status_code == 404
    reply = get(cluster, "/v1/completions")
    assert (reply.status_code, reply.headers["Allow"]) == (405, "POST")
