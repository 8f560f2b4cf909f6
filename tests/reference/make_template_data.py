"""Records what transformers makes of the templates in tests/data/text/templates/ and of short Jinja snippets.

Writes tests/data/text/chats.json and snippets.json. A result of null means that rendering fails.
"""

import json
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

DATA = Path(__file__).parents[1] / "data" / "text"


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


PARAMETERS = {"type": "object", "properties": {"città": {"enum": [1, 2.5, None, True]}}, "required": []}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": 'a <b> & "c"\n', "parameters": PARAMETERS},
    },
    {"type": "function", "function": {"name": "hidden", "parameters": {}}},
]
CALL = {"id": "call_12345", "function": {"name": "weather", "arguments": {"z": "Zürich", "a": [1, "it's"]}}}
QUESTION = turn("user", "  Wie geht's? 🙂\n")
CHATS = [
    {"messages": [QUESTION]},
    {"messages": [QUESTION], "kwargs": {"enable_thinking": False, "today": "2 Feb 2031"}},
    {
        "messages": [
            turn("system", " Be brief. "),
            QUESTION,
            turn("assistant", "<mind>\nhm\n</mind>\n\nGut."),
            QUESTION,
        ]
    },
    {"messages": [QUESTION, turn("assistant", "Gut.", reasoning="hm\n")], "add_generation_prompt": False},
    {"messages": [QUESTION, turn("assistant", "Sehr ")], "continue_final_message": True},
    {"messages": [QUESTION, QUESTION]},
    {"messages": [turn("user", [{"type": "text", "text": " a "}, {"type": "text", "text": "b"}])]},
    {
        "messages": [QUESTION, turn("assistant", None, tool_calls=[CALL]), turn("tool", '{"t": 3}')],
        "tools": TOOLS,
    },
    {
        "messages": [
            QUESTION,
            turn("assistant", "So:", tool_calls=[CALL, CALL]),
            turn("tool", "1"),
            turn("tool", "2"),
        ],
        "tools": TOOLS,
    },
]

VARIABLES = {
    "d": {"b": 1, "A": [1.0, None], "items": "shadowed"},
    "rows": [{"n": "b", "v": 2}, {"n": "A", "v": 0}, {"n": "a", "v": 2, "x": {"y": 1}}],
    "s": " Größe der  Welt-karte\n",
}
# Each line is rendered as one list.
EXPRESSIONS = (DATA / "expressions.txt").read_text().splitlines()
STATEMENTS = [
    "a\n  {% if true %}\n  b\n  {%+ endif +%}\nc {% if true %} d {%- endif -%} \n e\n\n",
    "a\r\n  {# note #}\r\nb {#- note -#} c\r\n  {{ 1 }}\r\n {{- 2 -}} \r\n",
    "{% raw %}\n{{ kept }} {% if %}\n  {% endraw %}\nx {%- raw -%} y {%- endraw %}",
    "{{ {'a': {'b': '}}'}}}} { } {{ 1, 2 }}",
    "{% set x = 1 %}{% for i in [1, 2] %}{{ x }}{% set x = i + 5 %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for c in 'abc' %}{{ loop.index }}{{ loop.revindex }}{{ loop.revindex0 }}{{ loop.length }}"
    "{{ loop.previtem }}{{ loop.nextitem }}{{ loop.cycle('-', '+') }}{% endfor %}",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}"
    "{% elif i > 4 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "{% for a in d %}{% for b in [] %}{% else %}{{ a }}{{ loop.index }}{% endfor %}{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{{ b }}{{ a }}{% endfor %}{% set p, q = 1, 2 %}{{ q }}{{ p }}",
    "{% set t | upper %} a {{ 1 }} {% endset %}[{{ t }}]{% filter trim | upper %} b {% endfilter %}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a }}{{ b }}{{ c }}{{ g }}{% endmacro %}{% set g = 'g' %}"
    "{{ m(1) }} {{ m(1, c=3) | upper }} {{ m(b=0, a=5) }} {{ m(1, missing) }}",
    "{% macro j(a, b, c=0) %}{{ a }}{{ b }}{{ c }}{% endmacro %}{{ j(*['a', 'b']) }} {{ j(1, *'xy') }} "
    "{{ j(c=3, *(1, 2)) }} {{ j(*[1], **{'b': 2}) }} {{ range(*[1, 4]) | list }} {{ s | replace(*'e-') }} "
    "{{ '{}{}'.format(*d) }} {{ 6 is divisibleby(*[3]) }}",
    "{% macro m(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}"
    "{{ m(1) }} {{ m(1, 2, 3, k=4) }} {{ m(a=5) }}",
    "{% macro m(kwargs, varargs=2) %}{{ kwargs }}{{ varargs }}{% endmacro %}{{ m(1) }}",
    "{% macro m(a) %}{{ d.varargs }}{% endmacro %}{{ m(*[1, 2]) }}",
    "{{ range(*3) }}",
    "{{ range(*[1], 2) }}",
    "{% macro down(n) %}{{ n }}{% if n %}{{ down(n - 1) }}{% endif %}{% endmacro %}{{ down(20) }}",
    "{% set ns = namespace(l=[]) %}{% for r in rows %}{% set ns.l = ns.l + [r.v] %}{% endfor %}"
    "{{ ns.l }}{{ ns['l'] }}",
    "{% if false %}{{ 1 | no_such_filter }}{% endif %}fine",
    *[
        "{{ missing.x }}",
        "{{ 'a' + 1 }}",
        "{{ 'a' + missing }}",
        "{{ 1 / 0 }}",
        "{{ 1 < 'a' }}",
        "{{ none | length }}",
    ],
    *[
        "{{ rows.append(1) }}",
        "{% set d.b = 2 %}",
        "{% for a, b in [[1]] %}{% endfor %}",
        "{{ range(100001) }}",
    ],
    *[
        "{% for a in none %}{% endfor %}",
        "{{ missing | tojson }}",
        "{{ 1 | no_such_filter }}",
        "{% include 'x' %}",
    ],
    *[
        "{% if 1 %}",
        "{% endif %}",
        "{{ 1 + }}",
        "{{ 'open }}",
        "{# open",
        "{% break %}",
        "{{ (1 }}",
        "{{ $ }}",
    ],
]


def render(template, messages, tools=None, kwargs=None, **flags):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token="<s>", eos_token="</s>"
    )
    flags.setdefault("add_generation_prompt", "continue_final_message" not in flags)
    try:
        return tokenizer.apply_chat_template(
            messages, tools, chat_template=template, tokenize=False, **flags, **(kwargs or {})
        )
    except Exception:
        return None


def save(name, content):
    (DATA / name).write_text(json.dumps(content, ensure_ascii=False, indent=1) + "\n")


def main():
    templates = {path.name: path.read_text() for path in sorted((DATA / "templates").iterdir())}
    prompts = [{name: render(template, **chat) for name, template in templates.items()} for chat in CHATS]
    save(
        "chats.json",
        [{"chat": json.dumps(chat), "prompts": texts} for chat, texts in zip(CHATS, prompts, strict=True)],
    )

    expressions = ["{{ [" + expression + "] }}" for expression in EXPRESSIONS]
    results = {source: render(source, [QUESTION], kwargs=VARIABLES) for source in expressions + STATEMENTS}
    assert all(results[source] for source in expressions), [
        source for source in expressions if not results[source]
    ]
    save("snippets.json", {"variables": json.dumps(VARIABLES), "results": results})


if __name__ == "__main__":
    main()
