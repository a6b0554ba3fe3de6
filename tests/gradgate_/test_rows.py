import json
import re

import pytest

from gradgate import GradgateError
from gradgate.data.rows.reading import read_rows
from tests.gradgate_.chats import WITH_TOOLS, chatml, marked, messages, write_rows

HI = ("user", "Hi", "assistant", "Ho")
SYSTEM = ("system", "Be brief")
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]
PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i", "image": None}]
GOOD = '{"question": "Hi", "answer": "Ho"}'


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"question": "Hi", "answer": "Ho", "id": 7}, HI),
        ({"question": "6 × 7", "answer": 42}, ("user", "6 × 7", "assistant", "42")),
        ({"prompt": "Hi", "completion": "Ho"}, HI),
        ({"prompt": messages(*SYSTEM, *HI[:2]), "completion": messages(*HI[2:])}, SYSTEM + HI),
        ({"instruction": "Hi", "output": "Ho"}, HI),
        ({"instruction": "Hi", "input": "", "output": "Ho", "system": None}, HI),
        ({"instruction": "a", "input": "b", "output": "c"}, ("user", "a\n\nb", "assistant", "c")),
        (
            {"instruction": "Hi", "output": "Ho", "system": "Be brief", "history": [["Hi", "Ho"]]},
            SYSTEM + HI + HI,
        ),
        ({"messages": messages(*HI), "text": None}, HI),
        ({"messages": None, "question": "Hi", "answer": "Ho"}, HI),
        ({"messages": json.dumps(messages(*HI))}, HI),
        ({"messages": messages("developer", "Be brief", "User", PARTS, *HI[2:])}, SYSTEM + HI),
        ({"conversations": SHAREGPT, "system": "Be brief", "tools": "[]"}, SYSTEM + HI),
        ({"conversations": messages(*HI)}, HI),
    ],
)
@pytest.mark.filterwarnings("error")
def test_each_kind_of_row_is_recognised(tmp_path, row, turns):
    assert marked(write_rows(tmp_path / "a.jsonl", row)) == [chatml(*turns)]


def test_replies_in_a_prompt_or_without_weight_are_only_context(tmp_path):
    turns = messages(*HI, "user", "And?", "assistant", "So")
    weighted = [turns[0], turns[1] | {"weight": 0}, turns[2], turns[3] | {"weight": 1}]
    rows = {"prompt": turns[:3], "completion": turns[3:]}, {"messages": weighted}
    expected = re.sub("[«»]", "", chatml(*HI)) + chatml("user", "And?", "assistant", "So")
    assert marked(write_rows(tmp_path / "a.jsonl", *rows)) == [expected] * 2


def test_sharegpt_and_openai_spell_the_same_tool_use(tmp_path):
    function, call = {"name": "add"}, {"name": "add", "arguments": {"a": "é"}}
    tool = {"type": "function", "function": function}
    between = [
        {"from": "function_call", "value": json.dumps(call)},
        {"from": "observation", "value": '{"sum": 1}'},
    ]
    sharegpt = {
        "conversations": [SHAREGPT[0], *between, SHAREGPT[1]],
        "tools": json.dumps([function]),
    }
    turns = messages(*HI[:2], "assistant", None, "tool", {"sum": 1}, *HI[2:])
    turns[1]["tool_calls"] = [{"id": "1", "function": call | {"arguments": '{"a":"é"}'}}]
    path = write_rows(tmp_path / "a.jsonl", sharegpt, {"messages": turns, "tools": [tool]})

    used = ("assistant", json.dumps(call, ensure_ascii=False), "tool", '{"sum": 1}')
    assert marked(path, WITH_TOOLS) == [json.dumps([tool]) + chatml(*HI[:2], *used, *HI[2:])] * 2


def test_a_conversation_without_turns_is_an_empty_row(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"messages": []}, {"messages": [], "text": "a"})
    with pytest.warns(UserWarning, match="Left out 1 of 2 rows"):
        assert list(read_rows(path)) == [(2, "a")]


def test_keys_that_are_not_used_are_named(tmp_path):
    row = {"question": "Hi", "answer": "Ho", "place": "A hall", "text": "Hi Ho", "id": 1}
    with pytest.warns(UserWarning, match=re.escape('keys ["place", "text"] of')):
        assert marked(write_rows(tmp_path / "a.jsonl", row)) == [chatml(*HI)]


def reply(**fields):
    return {"messages": [*messages(*HI[:2]), {"role": "assistant", "content": "Ho"} | fields]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"question": "Hi"},
            'the row has the keys ["question"], but needs one of input_ids, messages,',
        ),
        ({"question": "Hi", "answer": None}, '"answer" is null, not a string'),
        ({"question": "Hi", "answer": 1.5}, '"answer" is 1.5, not a string'),
        ({"问题": "", "answer\xa0": ""}, 'has the keys ["问题", "answer\\u00a0"]'),
        ({"question": "\ud83d", "answer": ""}, '"question" holds "\\ud83d", half of a surrogate'),
        ({"instruction": "a", "output": "b", "history": ["ab"]}, '"history" is ["ab"], not a list'),
        ({"prompt": "a", "completion": "b", "label": False}, '"label" marks this reply as one'),
        ({"conversations": SHAREGPT, "images": ["a.png"]}, 'the row has "images"'),
        ({"conversations": SHAREGPT, "tools": "[{"}, '"tools" is not valid JSON'),
        ({"messages": ["Hi"]}, '"messages" is ["Hi"], not a list of objects'),
        ({"messages": messages(*HI[:2])}, "the conversation has no reply"),
        ({"messages": messages(*SYSTEM, *HI), "system": "Be long"}, "different system prompts"),
        (reply(role="narrator"), 'in turn 2 of "messages", the role "narrator" is none of'),
        (reply(role=None), 'there is no "role" or "from"'),
        (reply(content=None), '"content" is missing or null'),
        (reply(content=[{"type": "image"}]), '"content" has a part of type "image"'),
        (reply(weight=0.5), '"weight" is 0.5, but it can only be 0 or 1'),
        (reply(role="user", reasoning="Hm"), "a user turn has tool calls or reasoning"),
        (reply(tool_calls=[{"arguments": {}}]), 'a tool call\'s "name" is null'),
        (reply(tool_calls=[{"name": "f", "arguments": "{"}]), '"arguments" is not valid JSON'),
        (reply(tool_calls=[{"name": "f", "arguments": '{"a": "\\ud83d"}'}]), "half of a surrogate"),
        (reply(extra=json.loads("[" * 200 + "]" * 200)), '"messages" is nested more than 64 deep'),
    ],
)
def test_a_bad_row_is_named_with_its_line_in_either_layout(tmp_path, row, cause):
    bad = json.dumps(row)
    for name, text in {"a.jsonl": f"{GOOD}\n\n{bad}", "a.json": f"[\n{GOOD},\n {bad}\n]"}.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(GradgateError, match=rf"{name}, line 3: .*{re.escape(cause)}"):
            list(read_rows(tmp_path / name))


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (f"\n{GOOD}\r\n\r\n  {GOOD} ", [2, 4]),
        (f"\ufeff[{GOOD},{GOOD}]", [1, 1]),
        (f"[\r\n{GOOD}\r\n,\r\n{GOOD},\r\n]\r\n", [2, 4]),
        (json.dumps([json.loads(GOOD)] * 2, indent=1), [2, 6]),
        (f"{json.dumps(json.loads(GOOD), indent=1)}\n" * 2, [1, 5]),
    ],
)
def test_each_layout_gives_the_same_rows_with_their_lines(tmp_path, text, lines):
    (tmp_path / "a.json").write_bytes(text.encode())
    found = [(line, row.messages) for line, row in read_rows(tmp_path / "a.json")]
    assert found == [(line, messages(*HI)) for line in lines]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", " holds no rows"),
        (f"[\n{GOOD}\n{GOOD}]", ", line 3: a comma is missing"),
        (f"[\n{GOOD},", ", line 2: the file ends before the array's closing bracket"),
        (f"[{GOOD}]\n[{GOOD}]", ", line 2: more follows the array"),
        ('[\n{"text":\n oops}]', ", line 2: not one whole JSON object (Expecting value at line 3,"),
        (f"```json\n{GOOD}", ', line 1: the row is not an object like {"text": "..."}, but starts'),
        ("[\n1]", ", line 2: the row is not an object"),
        (f"{GOOD},\n{GOOD}", ', line 1: "," follows the object'),
    ],
)
def test_a_broken_layout_is_named(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(GradgateError, match=re.escape(f"a.json{cause}")):
        list(read_rows(tmp_path / "a.json"))
