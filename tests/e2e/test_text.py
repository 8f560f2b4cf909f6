"""Long prompts and adapters' own chat templates, on a real front."""

import contextlib
import select

import pytest
from http_tools import copy_adapter, post, raw_post, send

# Copies 30 MB for each item, until its time is up. An import tries a template without a generation prompt.
SLOW_TEMPLATE = (
    "{% if add_generation_prompt %}{% set d = {'a' * 1000 * 30000: 1} %}"
    "{{ ([[]] * 99999) | map('select', **d) }}{% endif %}"
)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def cluster(start_module_cluster, tmp_path_factory):
    adapters = {}
    for name, template in {"slow": SLOW_TEMPLATE, "quick": "{{ messages[0].content }}"}.items():
        adapters[name] = copy_adapter("r5", tmp_path_factory.mktemp("adapters") / name)
        (adapters[name] / "chat_template.jinja").write_text(template)
    return start_module_cluster(adapters=adapters)


def test_a_long_prompt_is_counted_only_as_far_as_is_useful(cluster):
    def complete(prompt, **fields):
        return post(cluster, "/v1/completions", {"model": "base", "prompt": prompt, "max_tokens": 1} | fields)

    def tokenize(prompt):
        return post(cluster, "/tokenize", {"model": "base", "prompt": prompt}).json()

    limit = tokenize("a")["max_model_len"]
    assert complete("\n" * (limit - 4)).status_code == 200
    just_over = "\n" * (limit + 5)
    assert f"it has {tokenize(just_over)['count']} tokens" in complete(just_over).text

    long = "the troupe " * 10_000
    refusal = complete(long)
    assert refusal.status_code == 400
    assert f"over {2 * limit} tokens" in refusal.text
    assert tokenize(long)["count"] > 2 * limit
    assert complete(long, truncate_prompt_tokens=8).json()["usage"]["prompt_tokens"] == 8


def test_a_slow_template_holds_up_only_its_own_requests(cluster):
    def chat(model):
        return {"model": model, "messages": HELLO, "max_tokens": 1}

    assert post(cluster, "/tokenize", {"model": "slow", "prompt": "loads its text"}).status_code == 200
    with contextlib.ExitStack() as stack:
        slow = [
            stack.enter_context(raw_post(cluster, "/v1/chat/completions", chat("slow"))) for _ in range(16)
        ]
        for _ in range(3):
            assert post(cluster, "/v1/chat/completions", chat("quick")).status_code == 200
        answered, _, _ = select.select(slow, [], [], 0)
        assert not answered


def test_a_template_for_tools_is_read_from_its_own_folder(cluster, tmp_path):
    folder = copy_adapter("r5", tmp_path / "tune")
    (folder / "chat_template.jinja").write_text("plain")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("with {{ tools[0].function.name }}")
    cluster.run("adapter add", "added", folder)
    cluster.run("adapter upload", "uploaded", folder)
    files = [("files", (file.name, file.read_bytes())) for file in folder.rglob("*.*")]
    assert send(cluster, "POST", "/v1/adapters", data={"name": "posted"}, files=files).ok

    def tokens(model, **fields):
        return post(cluster, "/tokenize", {"model": model, "add_special_tokens": False} | fields).json()[
            "tokens"
        ]

    tools = [{"type": "function", "function": {"name": "clock"}}]
    for name in ["added", "uploaded", "posted"]:
        assert tokens(name, messages=HELLO) == tokens(name, prompt="plain")
        assert tokens(name, messages=HELLO, tools=tools) == tokens(name, prompt="with clock")
