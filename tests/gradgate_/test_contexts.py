"""Each reply is trained once, whole, after the prompt that a model would be given for it."""

import pytest

from gradgate import GradgateError
from gradgate.data.chat.sandbox import Template
from tests.gradgate_.chats import (
    END,
    FORGETTING,
    INST,
    START,
    THINKING,
    chatml,
    marked,
    messages,
    write_rows,
)
from tests.gradgate_.models import CHATML

TWICE = ("user", "Hi", "assistant", "Ho", "user", "And?", "assistant", "So")
EOT = "<|endoftext|>"


@pytest.fixture
def shown(tmp_path):
    def show(turns, template, **more):
        return marked(write_rows(tmp_path / "a.jsonl", {"messages": turns, **more}), template)

    return show


def reasoned(turns, *thoughts, field=False):
    """The replies get these thoughts in turn. None is none."""
    turns, thoughts = messages(*turns), iter(thoughts)
    for reply in (turn for turn in turns if turn["role"] == "assistant"):
        if (thought := next(thoughts)) is not None:
            inline = {"content": f"<think>{thought}</think>{reply['content']}"}
            reply |= {"reasoning_content": thought} if field else inline
    return turns


def unmarked(text):
    return text.replace("«", "").replace("»", "")


@pytest.mark.parametrize("field", [False, True])
def test_a_reply_whose_reasoning_is_dropped_later_takes_an_example_of_its_own(shown, field):
    assert shown(reasoned(TWICE, "Hm", "Ah", field=field), THINKING) == [
        chatml(*TWICE[:3], "<think>Hm</think>Ho"),
        unmarked(chatml(*TWICE[:4])) + chatml(*TWICE[4:7], "<think>Ah</think>So"),
    ]


@pytest.mark.parametrize("last", [None, "Ah"])
def test_without_earlier_reasoning_the_whole_rendering_is_the_one_example(shown, last):
    expected = chatml(*TWICE[:7], f"<think>{last or ''}</think>So")
    assert shown(reasoned(TWICE, None, last), THINKING) == [expected]


def test_only_the_replies_that_need_it_take_an_example(shown):
    first, second = shown(reasoned(TWICE * 2, None, "Hm", None, None), THINKING)
    assert first == unmarked(chatml(*TWICE[:4])) + chatml(*TWICE[4:7], "<think>Hm</think>So")
    past = chatml(*TWICE[:4]) + unmarked(chatml(*TWICE[4:]))
    assert second == past + chatml(*TWICE[:7], "<think></think>So")


def test_an_untrained_reply_takes_none_and_a_last_question_hides_no_reasoning(shown):
    turns = reasoned((*TWICE, "user", "Bye"), "Hm", "Ah")
    turns[1]["weight"] = 0
    expected = unmarked(chatml(*TWICE[:4])) + chatml(*TWICE[4:7], "<think>Ah</think>So")
    assert shown(turns, THINKING) == [expected]


@pytest.mark.parametrize(
    "first",
    [
        {"content": "<think>\nHo\n</think>\n\nHo"},
        {"content": "<think>Ho\n</think>\n\nHo"},
        {"content": "Ho\n</think>\n\nHo"},
        {"content": "Ho", "reasoning_content": "Ho"},
    ],
)
def test_reasoning_that_a_template_never_writes_follows_the_prompt_that_opens_it(shown, first):
    turns = messages(*TWICE[:7], "<think>\nAh</think>So")
    turns[1] |= first
    one, two = shown(turns, FORGETTING)
    assert one == f"<U>Hi<A>«<think>\nHo\n</think>\n\nHo{EOT}»"
    assert two == f"<U>Hi<A>Ho{EOT}<U>And?<A>«<think>\nAh</think>So{EOT}»"


def test_an_empty_think_block_is_not_dropped_either(shown):
    turns = messages(*TWICE[:3], "<think>\n\n</think>\n\nHo")
    assert shown(turns, FORGETTING) == [f"<U>Hi<A>«<think>\n\n</think>\n\nHo{EOT}»"]


def test_a_template_that_knows_no_reasoning_gets_it_within_think_tags(shown):
    replies = [f"<think>\n{t}\n</think>\n\n{said}" for t, said in (("Hm", "Ho"), ("Ah", "So"))]
    expected = chatml(*TWICE[:3], replies[0], *TWICE[4:7], replies[1])
    assert shown(reasoned(TWICE, "Hm", "Ah", field=True), CHATML) == [expected]


def test_a_prompt_that_opens_each_reply_is_there_for_each(shown):
    template = THINKING + '{{ "<think></think>" if add_generation_prompt and quick }}'
    assert len(shown(messages(*TWICE), template)) == 1
    one, two = shown(messages(*TWICE), template, chat_template_kwargs={"quick": True})
    assert one == chatml(*TWICE[:3], "<think></think>Ho")
    assert two.count("«") == 1


def test_a_system_prompt_that_moves_to_the_last_question_precedes_each_reply(shown):
    assert shown(messages("system", "S", *TWICE), INST) == [
        f"[INST]S\nHi[/INST]«Ho{EOT}»",
        f"[INST]Hi[/INST]Ho{EOT}[INST]S\nAnd?[/INST]«So{EOT}»",
    ]


def test_a_reply_that_no_form_keeps_whole_is_refused(shown):
    with pytest.raises(GradgateError, match=r"line 1: .* leaves out some of turn 2's text"):
        shown(messages(*TWICE[:3], "Ho " * 9), CHATML.replace("m.content", "m.content[:9]"))


def test_a_conversation_whose_examples_would_fill_memory_is_refused(shown, monkeypatch):
    monkeypatch.setattr("gradgate.data.chat.contexts.LONGEST", 10_000)
    with pytest.raises(GradgateError, match="more than 10,000 characters in all; split the row"):
        shown(reasoned(TWICE * 20, *["Hm"] * 40), THINKING)


def test_a_variable_that_hides_a_replys_end_is_refused(shown):
    template = CHATML.replace(END, f"{{{{ '{START}' if open and loop.index == 2 else '{END}' }}}}")
    with pytest.raises(GradgateError, match="does not set turn 3 apart"):
        shown(messages(*TWICE), template, chat_template_kwargs={"open": True})


@pytest.mark.parametrize(("thoughts", "examples"), [({}, 1), ({100: "Hm"}, 2)])
def test_the_work_is_linear_unless_the_examples_are_not(shown, monkeypatch, thoughts, examples):
    turns, render = [], Template.render
    monkeypatch.setattr(
        Template, "render", lambda t, given: turns.extend(given["messages"]) or render(t, given)
    )
    assert len(shown(reasoned(TWICE * 100, *map(thoughts.get, range(200))), THINKING)) == examples
    assert len(turns) < 20 * 400  # a prompt for each reply would take 100 * 400
