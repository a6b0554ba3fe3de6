"""All tool use takes one syntax, the template's own if it has one."""

import json
import re

import pytest

from gradgate.data.chat.chat import Chat
from gradgate.data.tokens.examples import read_examples
from tests.gradgate_.chats import INST, UNCUT, WITH_TOOLS, chatml, marked, tokenizer, write_rows
from tests.gradgate_.models import CHATML

EOT = "<|endoftext|>"
TOOLS = [{"type": "function", "function": {"name": "f"}}]

# Like Llama 3.1's: a reply holds one call, and any text beside it is dropped.
ONE_CALL = "{{ tools | map(attribute='function.name') | join if tools }}" + CHATML.replace(
    "{{ m.content }}",
    "{{ raise_exception('One call.') if m.tool_calls | length > 1 }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.x }})"
    "{% else %}{{ m.content }}{% endfor %}",
)


def call(x, **more):
    return {"type": "function", "function": {"name": "f", "arguments": {"x": x}}, **more}


def row(calls, results, text=None, tools=TOOLS):
    turns = [{"role": "user", "content": "Hi"}]
    turns.append({"role": "assistant", "content": text, "tool_calls": calls})
    turns += [{"role": "tool", **result} for result in results]
    turns += [{"role": "assistant", "content": "So"}] * bool(results)
    return {"messages": turns, "tools": tools}


@pytest.fixture
def shown(tmp_path):
    return lambda template, *rows: marked(write_rows(tmp_path / "a.jsonl", *rows), template)


@pytest.mark.filterwarnings("error")
def test_text_beside_a_call_is_kept_and_changes_no_syntax(shown):
    rows = [row([call(1)], [{"content": "one"}], text) for text in (None, "Let me see. ")]
    assert shown(ONE_CALL, *rows) == [
        "f" + chatml("user", "Hi", "assistant", reply, "tool", "one", "assistant", "So")
        for reply in ("f(1)", "Let me see.\n\nf(1)")
    ]


def test_parallel_calls_are_made_in_turn_each_with_its_result(shown):
    results = [{"content": "two", "tool_call_id": "b"}, {"content": "one", "tool_call_id": "a"}]
    calls = [call(1, id="a"), call(2, id="b")]
    assert shown(ONE_CALL, row(calls, results, "Both."), row(calls, [])) == [
        "f"
        + chatml("user", "Hi", "assistant", "Both.\n\nf(1)", "tool", "one", "assistant", "f(2)")
        + chatml("tool", "two", "assistant", "So"),
        "f" + chatml("user", "Hi", "assistant", "f(1)", "assistant", "f(2)"),
    ]


@pytest.mark.parametrize(
    ("ids", "answered", "order"),
    [
        (["call_1", "call_2"], ["call_2", "call_1"], [1, 0]),
        ([None, None], [None, None], [0, 1]),
        (["0", "0"], ["0", "0"], [0, 1]),
        ([7, "abcdefgh9"], [7, "abcdefgh9"], [0, 1]),
    ],
)
def test_calls_get_the_ids_that_a_template_demands_and_keep_their_results(
    shown, ids, answered, order
):
    calls = [call(1, id=each) for each in ids]
    results = [{"content": "r", "tool_call_id": each} for each in answered]
    [text] = shown(INST, row(calls, results, tools=[{"name": "f"}]))
    made = re.findall(r"f:(\w{9});", text)
    assert len({*made}) == 2
    assert ("abcdefgh9" in made) == ("abcdefgh9" in ids)
    assert text == (
        f"[TOOLS]f[INST]Hi[/INST]«[CALLS]f:{made[0]};f:{made[1]};{EOT}»"
        + "".join(f"[RESULT]r:{made[number]}[/RESULT]" for number in order)
        + f"«So{EOT}»"
    )


def test_tools_that_move_to_the_last_question_precede_each_reply(shown):
    talk = row([call(1, id="a" * 9)], [{"content": "r", "tool_call_id": "a" * 9}])
    talk["messages"] += [{"role": "user", "content": "Bye"}, {"role": "assistant", "content": "Ok"}]
    use = f"[INST]Hi[/INST]«[CALLS]f:aaaaaaaaa;{EOT}»[RESULT]r:aaaaaaaaa[/RESULT]«So{EOT}»"
    past = use.replace("«", "").replace("»", "")
    assert shown(INST, talk) == [f"[TOOLS]f{use}", f"{past}[TOOLS]f[INST]Bye[/INST]«Ok{EOT}»"]


def test_a_template_that_takes_arguments_as_json_and_lists_no_tools_still_writes_the_calls(shown):
    template = CHATML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
        "{% endfor %}",
    )
    with pytest.warns(UserWarning, match="spelled out in plain turns"):
        [text] = shown(template, row([call(1)], []))
    listing = f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>"
    assert text == chatml("system", listing, "user", "Hi", "assistant", 'f{"x": 1}')


def test_calls_without_a_list_of_tools_take_the_template_for_tool_use_too(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", row([call(1)], [], tools=None))
    vocabulary = tokenizer()
    chat = Chat(vocabulary, {"default": CHATML, "tool_use": WITH_TOOLS})
    [(ids, trained)] = read_examples([path], vocabulary, chat, UNCUT)
    assert "".join(vocabulary.decode(ids[trained])) == '{"name": "f", "arguments": {"x": 1}}'
