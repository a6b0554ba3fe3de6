"""Each trainer's way to write tool use gives the turns of OpenAI's, without Arrow's padding."""

import json

import pytest

from gradgate import GradgateError
from gradgate.data.rows.reading import read_rows
from tests.gradgate_.chats import messages
from tests.gradgate_.test_readers import FORMATS

pytestmark = pytest.mark.filterwarnings("error")

STRING = {"type": "string"}
OSLO, ROME = ({"name": "rain", "arguments": {"city": city}} for city in ("Oslo", "Rome"))


@pytest.fixture
def read(tmp_path):
    def rows(*given, kind="jsonl"):
        (path := tmp_path / f"a.{kind}").write_bytes(FORMATS[kind](list(given)))
        return [row for _, row in read_rows(path)]

    return rows


def tool(name="rain", required=(), **properties):
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def call(function, **identity):
    return {**identity, "type": "function", "function": function}


def calling(arguments, *tools, name="rain"):
    turns = messages("user", "Rain?", "assistant", "")
    turns[1]["tool_calls"] = [call({"name": name, "arguments": arguments})]
    return {"messages": turns, "tools": list(tools)}


def arguments_of(row):
    """As JSON, in which order and a number's type show."""
    return json.dumps(row.replies[0]["tool_calls"][0]["function"]["arguments"])


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


def expected(first=(), second=()):
    turns = messages(
        "user", "Rain?", "assistant", "Wait.", "tool", "1", "tool", "2", "assistant", "Yes."
    )
    turns[1]["tool_calls"] = [call(OSLO, **dict(first)), call(ROME, **dict(second))]
    return turns


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_llama_factorys_typed_parts(read, kind):
    calls = [*parts(tool_call=json.dumps(OSLO)), *parts(tool_call=json.dumps(ROME))]
    turns = messages(
        *("user", parts(text="Rain?"), "assistant", parts(reasoning="Hm", text="Wait.") + calls),
        *("tool", parts(text="1"), "tool", parts(text="2"), "assistant", parts(text="Yes.")),
    )
    wanted = expected()
    wanted[1] |= {"reasoning_content": "Hm", "thinking": "Hm"}
    assert read({"messages": turns}, kind=kind)[0].messages == wanted


@pytest.mark.parametrize(
    "roles", [("tool_call", "tool_response"), ("function_call", "observation")]
)
def test_calls_in_turns_of_their_own_are_one_reply(read, roles):
    caller, result = roles
    turns = messages(
        *("user", "Rain?", "assistant", "Wait."),
        *(caller, json.dumps(OSLO), caller, json.dumps(ROME)),
        *(result, "1", result, "2", "assistant", "Yes."),
    )
    assert read({"messages": turns})[0].messages == expected()


def test_the_first_calls_switch_is_that_of_the_next(read):
    turns = messages("user", "Rain?", "tool_call", OSLO, "tool_call", ROME, "tool_response", "1")
    turns[1]["loss"] = False
    [row] = read({"messages": turns + messages("assistant", "Yes.")})
    calls = {"tool_calls": [call(OSLO), call(ROME)], "weight": 0}
    assert row.replies == [*(m | calls for m in messages("assistant", "")), expected()[-1]]


def test_ids_survive_in_every_layout(read):
    wanted = expected({"id": "a"}, {"id": "b"})
    wanted[2]["tool_call_id"], wanted[3]["tool_call_id"] = "a", "b"
    bare = [wanted[0], wanted[1] | {"tool_calls": [OSLO | {"id": "a"}, ROME | {"id": "b"}]}]
    uses = [
        {"type": "tool_use", "id": identity, "name": "rain", "input": each["arguments"]}
        for identity, each in zip("ab", (OSLO, ROME), strict=True)
    ]
    results = [{"type": "tool_result", "tool_use_id": i, "content": c} for i, c in ("a1", "b2")]
    anthropic = messages(
        *("user", "Rain?", "assistant", [{"type": "text", "text": "Wait."}, *uses]),
        *("user", results, "assistant", "Yes."),
    )
    rows = read(*({"messages": turns} for turns in (wanted, bare + wanted[2:], anthropic)))
    assert [row.messages for row in rows] == [wanted] * 3


def test_a_reply_that_is_masked_in_part_is_refused(read):
    reply = [{"type": "text", "text": "41", "train": False}, {"type": "text", "text": "42"}]
    with pytest.raises(GradgateError, match='a part of "content" is masked'):
        read({"messages": messages("user", "Hi", "assistant", reply)})


PLACE = {"type": "object", "properties": {"city": STRING, "street": STRING}}


@pytest.mark.parametrize("spell", [dict, json.dumps])
@pytest.mark.parametrize(
    ("declared", "given", "kept"),
    [
        ({"city": STRING}, {"page": None, "city": "Oslo", "more": 1}, {"city": "Oslo", "more": 1}),
        ({"city": STRING, "page": None}, {"city": None, "page": None}, {"city": None}),
        ({}, {"city": None}, {}),
        ({"at": PLACE}, {"at": {"street": None, "page": None}}, {"at": {"street": None}}),
        ({"at": {"items": PLACE}}, {"at": [{"page": None}, None]}, {"at": [{}, None]}),
        ({"any": {"type": "object"}}, {"any": {"page": None}}, {"any": {"page": None}}),
    ],
)
def test_only_nulls_that_the_schema_declares_are_kept(read, spell, declared, given, kept):
    [row] = read(calling(spell(given), tool("other", page=STRING), tool(**declared)))
    assert arguments_of(row) == json.dumps(kept)


def test_a_call_to_a_tool_that_is_not_listed_loses_its_padding(read):
    assert arguments_of(*read(calling({"city": "Oslo", "page": None}))) == '{"city": "Oslo"}'


def test_a_tools_own_padding_is_left_out(read):
    city = STRING | {"default": None, "enum": ["Oslo", None]}
    [row] = read(calling({}, tool(city=city | {"items": None}, page=None, default=None)))
    assert row.tools == [tool(city=city)]


def test_the_schema_restores_what_parquet_changes(read):
    rain = tool(required=["city"], days={"type": "integer"}, city=STRING)
    tools = json.dumps([rain, tool("sun", city=STRING, days={"type": "number"})])
    rows = [calling({"city": "Oslo", "days": 0.5}, name="sun"), calling({"days": 2, "city": None})]
    rows = [row | {"tools": tools} for row in [*rows, calling({"city": "Rome"})]]
    wanted = ['{"city": "Oslo", "days": 0.5}', '{"days": 2, "city": null}', '{"city": "Rome"}']
    assert [*map(arguments_of, read(*rows, kind="parquet"))] == wanted


def test_a_tool_in_parquet_has_its_keys_in_the_usual_order(read):
    by_alphabet = json.loads(json.dumps(tool(city=STRING), sort_keys=True))
    [row] = read(calling({"city": "Oslo"}, by_alphabet), kind="parquet")
    assert json.dumps(row.tools) == json.dumps([tool(city=STRING)])


@pytest.mark.parametrize("key", ["arguments", "tools"])
def test_deep_json_in_a_string_is_refused(read, key):
    deep = '{"a":' * 600 + "1" + "}" * 600
    row = calling(deep) if key == "arguments" else calling({}) | {"tools": deep}
    with pytest.raises(GradgateError, match=f'"{key}" is nested more than 64 deep'):
        read(row)
