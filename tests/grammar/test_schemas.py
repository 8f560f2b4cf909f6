"""Grammars against the jsonschema package and Python's re, through the real matcher and no model."""

import json
import re
import subprocess

import jsonschema
import pytest
from harness import MODELS, PROGRAM

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
SPARSE = "".join(chr(0x20000 + 2 * number) for number in range(20_000))
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}


def pet(kind, **properties):
    return {"properties": {"kind": {"const": kind}, **properties}, "required": ["kind"]}


# A schema, values that it must serve, and values that don't fit.
CASES = [
    (TEXT, ['a"\\\n\x01é🦜', ""], [1]),
    (TEXT | {"minLength": 2}, ["é\n", "abc"], ["é", ""]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["éé", "abc"], ["é", "abcd"]),
    (TEXT | {"maxLength": 100}, ["a" * 100, 'two\n"lines"'], ["a" * 101, "a\n" * 51]),
    (TEXT | {"pattern": "^[a-c]+$", "maxLength": 3}, ["abc"], ["abca", "d", ""]),
    (TEXT | {"pattern": r"\d\d"}, ['a "12" b'], ["1 2"]),
    (TEXT | {"pattern": r'^a|["\\]$'}, ["ab", 'b"', "b\\"], ["ba"]),
    (TEXT | {"pattern": r"^\W\S[^\w\s]\D.$"}, ["-é!xé"], ["é-!xa"]),
    (TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5"], ["-.", ""]),
    (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29", "2024-04-31"]),
    (TEXT | {"format": "date-time", "pattern": "Z$"}, ["2024-01-31T23:59:59.5Z"], ["2024-01-31T24:00:00Z"]),
    (TEXT | {"format": "ipv6"}, ["::", "1::2", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4::5:6:7:8"]),
    (TEXT | {"format": "ipv4"}, ["10.0.0.255"], ["10.0.0.256", "01.0.0.1"]),
    (TEXT | {"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
    (TEXT | {"format": "email", "maxLength": 8}, ["a.b@c.de"], ["a.b@cd.ef", "ab"]),
    (TEXT | {"format": "a label"}, ["anything"], [None]),
    (WHOLE | {"minimum": -12.5, "exclusiveMaximum": 109}, [-12, 0, 99, 108], [-13, 109, 1.5, 1000]),
    (WHOLE | {"exclusiveMinimum": 2**63 - 2}, [2**63 - 1], [2**63 - 2]),
    (WHOLE | {"multipleOf": 7, "maximum": 30}, [28, 0, -700], [35, 8]),
    (
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        [0.001, 0.999],
        [0, 0.0, 1, 1.0, -0.5],
    ),
    ({"type": "number", "minimum": -2.25, "maximum": -0.1}, [-2.25, -0.1, -1], [-2.251, -0.09, 0]),
    ({"type": "number", "maximum": 1.7976931348623157e308}, [-3.5, 12], ["1"]),
    ({"type": ["string", "null"], "enum": ["a", "bb", None, 1], "maxLength": 1}, ["a", None], ["bb", 1]),
    ({"enum": [{"a": [1, "x"]}, {"b": 1}], "required": ["a"]}, [{"a": [1, "x"]}], [{"b": 1}]),
    ({"items": WHOLE, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]], [[1], [1, 2, 3, 4], [1, "a"]]),
    ({"prefixItems": [WHOLE, TEXT], "items": False}, [[], [1], [1, "a"]], [["a"], [1, "a", 1]]),
    (
        {"properties": {"a": WHOLE, "b": False}, "required": ["c"]},
        [{"a": 1, "c": [{}]}],
        [{"a": 1}, {"b": 1, "c": 1}],
    ),
    (
        {"properties": dict.fromkeys("abc", WHOLE), "minProperties": 1, "maxProperties": 2},
        [{"a": 1, "c": 1}],
        [{}, dict.fromkeys("abc", 1)],
    ),
    (
        {"properties": {"a": WHOLE}, "additionalProperties": TEXT},
        [{"a": 1, "ab": "x"}],
        [{"a": "x"}, {"b": 1}],
    ),
    (
        {"patternProperties": {"^a": WHOLE, "b$": {"minimum": 5}}, "additionalProperties": False},
        [{"ax": 1, "xb": 5}],
        [{"ab": 1}, {"c": 1}],
    ),
    (
        {"type": "object", "propertyNames": {"maxLength": 2}, "additionalProperties": WHOLE},
        [{"ab": 1}],
        [{"abc": 1}],
    ),
    (
        {"$defs": {"node": NODE}, "$ref": "#/$defs/node", "required": ["next"]},
        [{"next": {"next": None}}],
        [{}],
    ),
    (
        {"allOf": [{"properties": {"a": WHOLE}}, {"properties": {"a": {"minimum": 3}}, "required": ["a"]}]},
        [{"a": 3}],
        [{"a": 2}, {}],
    ),
    ({"oneOf": [pet("cat", lives=WHOLE), pet("dog")]}, [{"kind": "cat", "lives": 9}, {"kind": "dog"}], [{}]),
    (
        {"properties": dict.fromkeys("ab", WHOLE), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{"a": 1, "b": 1}, {}],
    ),
    (
        {"oneOf": [{"properties": {"kind": {"const": kind}, "a": WHOLE}} for kind in "xy"]},
        [{"kind": "y"}],
        [{"a": 1}],
    ),
    ({"anyOf": [{"not": {}}, WHOLE]}, [1], ["a"]),
    (
        {"patternProperties": {"^a$": WHOLE}, "additionalProperties": TEXT},
        [{"a": 1, "b": "x"}],
        [{"a\n": "x"}],
    ),
    ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}, TEXT]}, [1, 3, "a"], [2]),
]
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
OLD_CASES = [
    (DRAFT_4 | WHOLE | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    (DRAFT_4 | {"prefixItems": [TEXT], "items": WHOLE}, [[1]], [["a"]]),
    (DRAFT_4 | {"items": [WHOLE], "additionalItems": TEXT}, [[1, "a", "b"]], [[1, 1]]),
]


@pytest.fixture(scope="module")
def probe():
    command = [PROGRAM.parent / "grammar_probe", MODELS / "llama"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def ask(**order):
            print(json.dumps(order), file=process.stdin, flush=True)
            result = json.loads(process.stdout.readline())
            assert "fault" not in result, result["fault"]
            return result

        yield ask


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def name_of(case):
    return json.dumps(case)[:60]


@pytest.mark.parametrize("case", CASES + OLD_CASES, ids=name_of)
def test_a_grammar_takes_what_fits_and_nothing_else(probe, case):
    schema, good, bad = case
    expected = [True] * len(good) + [False] * len(bad)
    assert [validator(schema).is_valid(value) for value in good + bad] == expected
    result = probe(
        schema=schema, texts=[json.dumps(value, ensure_ascii=False) for value in good + bad], samples=40
    )
    assert result.get("accepted") == expected, result
    assert result["samples"]
    for text in result["samples"]:
        validator(schema).validate(json.loads(text))


@pytest.mark.parametrize(
    "form", ["hermes", "llama3_json", "mistral", "mistral_list", "qwen3_xml", "gemma4", "harmony"]
)
def test_a_sampled_call_is_read_back_and_fits(probe, form):
    ended = 0
    for inner, _, _ in CASES:
        schema = {"properties": {"x": inner}, "required": ["x"], "$defs": {"node": NODE}}
        result = probe(schema=schema, form=form, samples=10)
        assert "samples" in result, (inner, result)
        ended += len(result["samples"])
        for text in result["samples"]:
            validator(schema).validate(json.loads(text))
    assert ended > 7 * len(CASES)


@pytest.mark.parametrize(
    "schema, cause",
    [
        ({"properties": {"a": {"not": TEXT}}}, "not at #/properties/a "),
        ({"if": TEXT, "then": False}, "if at #"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"dependentSchemas": {"a": {}}}, "dependentSchemas"),
        ({"dependencies": {"a": ["b"]}}, "dependencies"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"contains": TEXT}, "contains"),
        ({"unevaluatedProperties": False}, "unevaluatedProperties"),
        ({"type": "number", "multipleOf": 0.1}, "multipleOf"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "https://example.com/schema"}, r"\$ref"),
        ({"$ref": "#/nowhere"}, "points at nothing"),
        ({"$ref": "#"}, "back to itself"),
        ({"type": "text"}, "type"),
        ({"required": "a"}, "required at # is malformed"),
        (TEXT | {"pattern": r"(a)\1"}, r"pattern.*\\1"),
        (TEXT | {"pattern": r"\bword"}, r"\\b"),
        (TEXT | {"format": "regex"}, "format regex"),
        (TEXT | {"minLength": 3, "maxLength": 2}, "no value"),
        (TEXT | {"pattern": r"^\ud83d\ude00$"}, "no value"),
        (TEXT | {"pattern": f"[{SPARSE}]({'|' * 300_000})"}, "too complex"),
        ({"pattern": f"^[{SPARSE[:3000]}]{{200}}$", "enum": [""] * 8000}, "too complex"),
        (False, "no value"),
        (TEXT | {"pattern": "a[ab]{40}$"}, "too complex"),
        (TEXT | {"pattern": "((a{1000}){1000}){1000}"}, "too complex"),
        (TEXT | {"pattern": "(" * 5000}, "nests deeper"),
        ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": -n}]} for n in range(60)]}, "too complex|over"),
    ],
    ids=name_of,
)
def test_what_cannot_be_enforced_is_refused_by_name(probe, schema, cause):
    assert re.search(cause, probe(schema=schema)["refusal"])


def test_many_long_urls_are_served(probe):
    url = TEXT | {"format": "uri", "minLength": 1, "maxLength": 2083}
    schema = {"properties": {f"link{number}": dict(url) for number in range(30)}}
    assert probe(schema=schema, texts=['{"link9": "https://example.com/a?b"}'])["accepted"] == [True]


def test_a_branch_may_change_the_type_of_a_parameter_in_xml(probe):
    schema = {
        "properties": {"a": {"maxLength": 5}},
        "required": ["a"],
        "anyOf": [{"properties": {"a": WHOLE}}],
    }
    samples = probe(schema=schema, form="qwen3_xml", samples=5)["samples"]
    assert samples and all(validator(schema).is_valid(json.loads(text)) for text in samples)


def test_keywords_may_be_the_names_of_properties(probe):
    schema = {
        "properties": {"not": TEXT, "if": TEXT},
        "examples": [{"contains": 1}],
        "$defs": {"unused": {"not": {}}},
    }
    assert probe(schema=schema, texts=['{"not": "a", "if": "b"}'])["accepted"] == [True]


def test_a_reference_may_have_a_percent_sign_that_is_no_escape(probe):
    schema = {
        "prefixItems": [{"$ref": "#/$defs/10%discount"}, {"$ref": "#/$defs/a%20b"}],
        "$defs": {"10%discount": WHOLE, "a b": TEXT},
    }
    assert probe(schema=schema, texts=['[1, "a"]', '["a"]']).get("accepted") == [True, False]


def test_json_has_no_raw_control_character_lone_surrogate_or_second_spelling_of_a_key(probe):
    assert probe(schema=TEXT, texts=['"\t"', r'"\ud83e"', r'"\ud83e\udd9c"'])["accepted"] == [
        False,
        False,
        True,
    ]
    schema = {"properties": {"a": WHOLE}, "additionalProperties": TEXT}
    assert probe(schema=schema, texts=[r'{"\u0061": "x"}'])["accepted"] == [False]


@pytest.mark.parametrize(
    "pattern",
    [r"(ab|c)*d{2,3}", r"[^a-y\n]{3}\.?", r"[\w.-]+@é[α-ω]\t", r"(?P<n>\d+?)(?:,\d)?$", r"x{a}|\x41[\]\\-]"],
)
def test_a_sample_of_a_regex_matches_it(probe, pattern):
    samples = probe(regex=pattern, samples=100)["samples"]
    assert len(set(samples)) > 2
    assert all(re.fullmatch(pattern, text) for text in samples)
