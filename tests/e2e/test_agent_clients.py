"""Real clients, at their default settings, against a real model with the example adapter that calls tools.

The first run downloads the model (270 MB). tests/agent-requirements.txt lists the frameworks, whose tests are
skipped unless they are installed.
"""

import json
import os

import anthropic
import huggingface_hub
import openai
import pydantic
import pytest
from harness import ROOT, head, worker

os.environ.update(
    no_proxy="127.0.0.1,localhost",
    HF_HUB_DISABLE_TELEMETRY="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    LANGSMITH_TRACING="false",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS="True",
    OTEL_SDK_DISABLED="true",
)

FACT = "Ada is 36 years old."
QUESTION = "What is the weather in Paris?"
WEATHER = "sunny, 21 degrees"


class Person(pydantic.BaseModel):
    name: str
    age: int


class Place(pydantic.BaseModel):
    city: str


class Report(pydantic.BaseModel):
    city: str
    degrees: int


ADA = Person(name="Ada", age=36)
TOOL = {"name": "get_weather", "description": "Get the weather in a city."}


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module", autouse=True)
def url(start_module_cluster):
    model = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "model.safetensors"],
        ignore_patterns="*/*",
    )
    cluster = start_module_cluster(
        model=model,
        adapters={"tools": ROOT / "examples/adapters/tools"},
        nodes=[head(), worker("a", pool="256MiB")],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_BASE_URL", f"{cluster.url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", cluster.url)
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
            patch.setenv(name, "none")
        yield cluster.url


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return WEATHER if city == "Paris" else "unknown"


def test_openai_chat():
    chat = openai.OpenAI().chat.completions
    assert (
        chat.parse(model="tools", messages=user(FACT), response_format=Person).choices[0].message.parsed
        == ADA
    )

    messages, tools = user(QUESTION), [openai.pydantic_function_tool(Place, **TOOL)]
    with chat.stream(model="tools", messages=messages, tools=tools) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    assert len(pieces) > 2
    (call,) = message.tool_calls
    result = get_weather(call.function.parsed_arguments.city)
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": result}]
    assert "21" in chat.create(model="tools", messages=messages, tools=tools).choices[0].message.content


def test_openai_responses():
    responses = openai.OpenAI().responses
    with responses.stream(model="tools", input=FACT, text_format=Person) as stream:
        assert stream.get_final_response().output_parsed == ADA

    tools = [openai.pydantic_function_tool(Place, **TOOL)]
    first = responses.parse(model="tools", input=QUESTION, tools=tools)
    (call,) = first.output
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": get_weather(call.parsed_arguments.city),
    }
    last = responses.parse(
        model="tools", input=[*user(QUESTION), call, result], tools=tools, text_format=Report
    )
    assert last.output_parsed == Report(city="Paris", degrees=21)


def test_anthropic():
    client = anthropic.Anthropic()
    asked = {"model": "tools", "max_tokens": 1024}
    assert client.messages.parse(**asked, messages=user(FACT), output_format=Person).parsed_output == ADA

    messages, tools = user(QUESTION), [TOOL | {"input_schema": Place.model_json_schema()}]
    with client.messages.stream(**asked, messages=messages, tools=tools) as stream:
        first = stream.get_final_message()
    assert first.stop_reason == "tool_use"
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": get_weather(**call.input)}
    messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    last = client.messages.create(**asked, messages=messages, tools=tools)
    assert "21" in last.content[0].text and last.stop_reason == "end_turn"
    counted = client.messages.count_tokens(model="tools", messages=messages, tools=tools)
    assert counted.input_tokens == last.usage.input_tokens


def test_anthropics_tool_runner():
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="tools", max_tokens=1024, messages=user(QUESTION), tools=[anthropic.beta_tool(get_weather)]
    )
    assert "21" in runner.until_done().content[0].text


@pytest.mark.parametrize("model", ["openai:tools", "openai-chat:tools"])
def test_pydantic_ai(model):
    agent = pytest.importorskip("pydantic_ai").Agent
    assert agent(model).run_sync("Hello").output
    assert agent(model, output_type=Person).run_sync(FACT).output == ADA
    assert agent(model, tools=[get_weather], output_type=Report).run_sync(QUESTION).output.degrees == 21


def test_the_agents_sdk():
    agents = pytest.importorskip("agents")

    def run(prompt, **settings):
        return agents.Runner.run_sync(
            agents.Agent(name="Helper", model="tools", **settings), prompt
        ).final_output

    assert run("Hello")
    assert run(FACT, output_type=Person) == ADA
    assert run(QUESTION, tools=[agents.function_tool(get_weather)], output_type=Report).degrees == 21


def test_langchain():
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model="tools")
    assert model.with_structured_output(Person).invoke(FACT) == ADA
    agent = pytest.importorskip("langchain.agents").create_agent(model, [get_weather], response_format=Report)
    assert agent.invoke({"messages": user(QUESTION)})["structured_response"].degrees == 21


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
def test_litellm(url, provider):
    litellm = pytest.importorskip("litellm")
    litellm.telemetry = False
    where = {"model": f"{provider}/tools", "api_base": url if provider == "anthropic" else f"{url}/v1"}

    def answer(messages, **fields):
        return litellm.completion(**where, messages=messages, **fields).choices[0].message

    assert Person.model_validate_json(answer(user(FACT), response_format=Person).content) == ADA
    tools = [{"type": "function", "function": TOOL | {"parameters": Place.model_json_schema()}}]
    first = answer(user(QUESTION), tools=tools)
    (call,) = first.tool_calls
    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": get_weather(**json.loads(call.function.arguments)),
    }
    assert "21" in answer([*user(QUESTION), first, result], tools=tools).content
    with pytest.raises(litellm.ContextWindowExceededError):
        answer(user("Hello " * 9000), max_tokens=9000)
