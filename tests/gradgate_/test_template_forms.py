"""Templates that take reasoning, tools or text in forms of their own."""

import json

import pytest

from gradgate import GradgateError
from gradgate.data.chat.chat import Chat
from gradgate.data.rows.messages import read_messages
from tests.gradgate_.chats import (
    CHANNEL_TOKENS,
    CHANNELS,
    START,
    chatml,
    examples_of,
    marked,
    messages,
    tokenizer,
    with_tokens,
    write_rows,
)
from tests.gradgate_.models import CHATML

pytestmark = pytest.mark.filterwarnings("ignore:.*(stays text|plain turns)")

VOCABULARY = with_tokens(["<tools:>"], [*CHANNEL_TOKENS, "[THINK]", "[/THINK]"])
THOUGHT, NO_THOUGHT = "<|channel>thought\nHm\n<channel|>", "<|channel>thought\n<channel|>"
HI = ("user", "Hi", "assistant", "Ho")

# Like Ministral 3's: it takes reasoning only as a typed part.
THINKING_PARTS = CHATML.replace(
    "{{ m.content }}",
    "{% for p in m.content if m.content is not string %}"
    "{{ p.text if p.type == 'text' else '[THINK]' ~ p.thinking ~ '[/THINK]' }}"
    "{% else %}{{ m.content }}{% endfor %}",
)
# Like Phi-4-mini's and OLMo 3's: it takes the tools and the calls as strings in the turns.
KEYED = CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{{ '<tools:>' ~ m.tools if m.tools }}{{ m.function_calls }}"
)


@pytest.fixture
def shown(tmp_path):
    def show(template, turns, **more):
        path = write_rows(tmp_path / "a.jsonl", {"messages": turns, **more})
        return marked(path, template, VOCABULARY)

    return show


def asking(*names, arguments=None, **reply):
    """A question, and a reply that calls these tools, with a result for each."""
    calls = [{"name": name, "arguments": arguments or {}} for name in names]
    turns = [*messages("user", "Hi"), {"role": "assistant", "tool_calls": calls, **reply}]
    return turns + [{"role": "tool", "content": name.upper()} for name in names]


def prompt_of(template, turns, thinking=None):
    chat = Chat(VOCABULARY, {"default": template})
    return "".join(VOCABULARY.spell(chat.prompt(read_messages(turns, "prompt"), thinking)))


@pytest.mark.parametrize(
    "reply",
    [
        {"reasoning_content": "Hm"},
        {"content": "<think>\nHm\n</think>\n\nHo"},
        {"content": "<think>Hm</think>Ho", "reasoning_content": "Hm"},
        {"content": f"{THOUGHT}Ho"},
    ],
)
@pytest.mark.parametrize(
    "template", [CHANNELS, CHANNELS.replace("m.reasoning_content and", "false and")], ids=range(2)
)
def test_reasoning_takes_the_templates_tags_and_switches_thinking_on(shown, template, reply):
    turns = messages(*HI, "user", "And?", "assistant", "So")
    turns[1] |= reply
    assert shown(template, turns) == [
        f"<on><U>Hi<end><A>«{THOUGHT}Ho<end>»",
        "<on><U>Hi<end><A>Ho<end><U>And?<end><A>«So<end>»",
    ]


def test_a_row_may_keep_thinking_off(shown):
    turns = messages("user", "Hi", "assistant", f"{THOUGHT}Ho")
    [text] = shown(CHANNELS, turns, chat_template_kwargs={"enable_thinking": False})
    assert text == f"<U>Hi<end><A>«{THOUGHT}Ho<end>»"


def test_an_empty_thought_that_only_the_prompt_has_precedes_each_reply(shown):
    assert shown(CHANNELS, messages(*HI, "user", "And?", "assistant", "So")) == [
        f"<U>Hi<end><A>«{NO_THOUGHT}Ho<end>»",
        f"<U>Hi<end><A>Ho<end><U>And?<end><A>«{NO_THOUGHT}So<end>»",
    ]


def test_it_precedes_a_reply_between_two_that_follow_results(shown):
    turns = [*asking("f", weight=0), *messages("assistant", "A", "user", "Q")]
    turns += [asking("g")[1], *messages("tool", "G", "assistant", "B")]
    first, second = shown(CHANNELS, turns)
    assert first.endswith(f"<U>Q<end><A>«{NO_THOUGHT}<call>g<result>»")
    assert second.endswith("«A<end>»<U>Q<end><A><call>g<result>gG</result>«B<end>»")


def test_results_within_the_models_turn_are_not_trained_and_keep_their_calls(shown):
    turns = [*asking("f", "g", content="Well.", reasoning="Hm"), *messages("assistant", "So")]
    calls = f"{THOUGHT}Well.<call>f<call>g<result>"
    assert shown(CHANNELS, turns) == [
        f"<on><U>Hi<end><A>«{calls}»fF</result><result>gG</result>«So<end>»"
    ]
    stops = Chat(VOCABULARY, {"default": CHANNELS}).stop_ids
    assert sorted(VOCABULARY.spell(stops)) == ["<end>", "<result>", "<|endoftext|>"]


def test_a_template_that_sorts_by_a_control_token_in_the_data_is_refused(shown):
    with pytest.raises(GradgateError, match="the chat template acts on it"):
        shown(CHANNELS, asking("f", arguments={"<end>": 1, "b": 2}))


@pytest.mark.parametrize("reply", [{"reasoning": "Hm"}, {"content": "[THINK]Hm[/THINK]Ho"}])
def test_reasoning_becomes_a_typed_part_where_the_template_takes_that(tmp_path, shown, reply):
    turns = messages("user", "[THINK]", *HI[2:])
    turns[1] |= reply
    assert shown(THINKING_PARTS, turns) == [chatml("user", "[THINK]", HI[2], "[THINK]Hm[/THINK]Ho")]
    [(ids, _)] = examples_of(tmp_path / "a.jsonl", THINKING_PARTS, VOCABULARY)
    assert ids.tolist().count(VOCABULARY.special["[THINK]"]) == 1


def test_reasoning_in_the_text_begins_as_the_prompt_does(shown):
    template = CHATML + "{{ '<think>' if add_generation_prompt }}"
    [text] = shown(template, messages(*HI), reasoning="Hm")
    assert text == chatml(*HI[:3], "<think>Hm\n</think>\n\nHo")


@pytest.mark.parametrize(
    "content",
    [
        "{% for p in m.content %}{{ p.text }}{% endfor %}",
        "{{ m.content if m.role == 'system' else m.content[0]['text'] + '' }}",
    ],
)
def test_text_becomes_a_typed_part_where_the_template_takes_no_string(shown, content):
    template, turns = CHATML.replace("{{ m.content }}", content), ("system", "S", *HI)
    assert shown(template, messages(*turns)) == [chatml(*turns)]
    assert prompt_of(template, messages(*HI[:2])) == f"{chatml(*HI[:2])}{START}assistant\n"


def test_tools_go_under_the_system_turns_key_and_its_token_is_text_elsewhere(tmp_path, shown):
    turns = ("user", "<tools:>", *HI[2:])
    [text] = shown(KEYED, messages(*turns), tools=[{"name": "f"}])
    assert text == chatml("system", '<tools:>[{"name": "f"}]', *turns)
    [(ids, _)] = examples_of(tmp_path / "a.jsonl", KEYED, VOCABULARY)
    assert ids.tolist().count(VOCABULARY.added["<tools:>"]) == 1


@pytest.mark.parametrize(("number", "key"), [(0, "tools"), (2, "function_calls")])
def test_tool_use_in_one_familys_form_is_trained_or_refused(shown, number, key):
    turns = messages("system", "S", *HI)
    turns[number] |= {key: "f()", "content": None if number else "S"}
    assert "f()" in shown(KEYED, turns)[0]
    with pytest.raises(GradgateError, match=f'leaves out the "{key}" of turn {number + 1}'):
        shown(CHATML, turns)


def test_results_within_a_reply_are_refused(shown):
    turns = asking("f", tool_responses=[{"name": "f", "response": 1}])[:2]
    with pytest.raises(GradgateError, match="result, which needs a turn of its own"):
        shown(CHANNELS, turns)


def test_a_space_that_the_prompt_lacks_is_the_replys(shown):
    template = (
        "{% for m in messages %}"
        "{{ '<U>' ~ m.content ~ '<A>' if m.role == 'user' else ' ' ~ m.content ~ '<end>' }}"
        "{% endfor %}"
    )
    assert shown(template, messages(*HI)) == ["<U>Hi<A>« Ho<end>»"]


def test_a_prompt_has_earlier_turns_as_they_are_trained(shown):
    turns = asking("f", reasoning="Hm")
    [text] = shown(CHATML, [*turns, *messages("assistant", "So")])
    assert prompt_of(CHATML, turns) == text.rpartition("«")[0].replace("«", "").replace("»", "")
    assert json.dumps({"name": "f", "arguments": {}}) in text


def test_a_prompt_of_which_the_template_leaves_out_a_turn_is_refused():
    template = CHATML.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(GradgateError, match=r"a prompt: .* leaves out turn 1 \(system\)"):
        Chat(tokenizer(), {"default": template}).prompt(messages("system", "S", *HI[:2]))


def test_a_chat_goes_on_after_reasoning_that_was_cut_off():
    turns = messages(*HI[:3], "<|channel>thought\nHm", "user", "And?")
    assert prompt_of(CHANNELS, turns, True) == "<on><U>Hi<end><A><end><U>And?<end><A>"
