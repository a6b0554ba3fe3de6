"""What a row's keys say about training is followed, or the row is refused."""

import csv
import json
import re

import pytest

from gradgate import GradgateError
from gradgate.data.rows.columns import parse_columns
from gradgate.data.rows.reading import read_rows
from tests.gradgate_.chats import THINKING, chatml, marked, messages, write_rows
from tests.gradgate_.test_readers import FORMATS

pytestmark = pytest.mark.filterwarnings("error")

HI = ("user", "Hi", "assistant", "Ho")
QA = {"question": "Hi", "answer": "Ho"}
FALSE = [False, 0, 0.0, "0", "0.0", "0,00", "FALSE", " false ", "No", "n", "FALSCH", "FAUX"]
FALSE += ["\uff10", "'0", "No."]
TRUE = [True, 1, 1.0, "1", "1.0", "1,00", "TRUE", "yes", "WAHR"]
KINDS = ["jsonl", "csv", "parquet"]


@pytest.fixture
def file(tmp_path):
    def save(*rows, kind="jsonl"):
        (path := tmp_path / f"a.{kind}").write_bytes(FORMATS[kind](list(rows)))
        return path

    return save


def rows_of(path, columns=None):
    return [row for _, row in read_rows(path, parse_columns(columns))]


def turns_of(path, columns=None):
    return [row.messages for row in rows_of(path, columns)]


def untrained(*turns):
    return re.sub("[«»]", "", chatml(*turns))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "key",
    [
        *("response", "Reply", "answer", "output", "target", "modelResponse", "Answer text"),
        *("Réponse", "Ответ", "回答", "generated_text"),
    ],
)
def test_a_reply_beside_a_text_is_ambiguous(file, kind, key):
    path = file({"text": "Hi", key: "Ho"}, kind=kind)
    with pytest.raises(GradgateError, match=rf'(?i)"{key}" beside "text".* --columns'):
        rows_of(path)
    assert turns_of(path, f"question=text,answer={key}") == [messages(*HI)]
    assert rows_of(path, "text=text") == ["Hi"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_documents_other_keys_are_no_reply(file, kind):
    keys = ("id", "url", "title", "answer_id", "num_replies", "in_reply_to", "target_language")
    row = {"text": "Hi", "answer": "", "weight": 0.5} | dict.fromkeys(keys, "7")
    assert rows_of(file(row, kind=kind)) == ["Hi"]


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("key", ["context", "history", "reasoning", "system", "weight"])
def test_pandas_nan_is_a_missing_value(file, kind, key):
    assert turns_of(file(QA | {key: float("nan")}, kind=kind)) == [messages(*HI)]


def test_a_documents_label_or_prompt_is_named_as_unused(file):
    with pytest.warns(UserWarning, match=re.escape('keys ["label", "prompt"] of')):
        assert rows_of(file({"text": "Hi", "label": "spam", "prompt": "Write"})) == ["Hi"]


def retried(**flag):
    turns = messages(*HI, "user", "No", "assistant", "So")
    return {"messages": [turns[0], turns[1] | flag, *turns[2:]]}


@pytest.mark.parametrize(
    "key", ["weight", "loss_weight", "loss_mask", "step_loss_mask", "Loss", "train", "training"]
)
def test_a_turn_that_is_flagged_false_is_only_context(file, key):
    last = chatml("user", "No", "assistant", "So")
    found = marked(file(*(retried(**{key: value}) for value in [*FALSE, *TRUE, None])))
    assert found == [untrained(*HI) + last] * len(FALSE) + [chatml(*HI) + last] * (len(TRUE) + 1)


@pytest.mark.parametrize(
    "flag",
    [
        {"mask": 1},
        {"masked": "yes"},
        {"lossScale": 0},
        {"token_weights": [0, 1]},
        {"trainable": False},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"ignore": True},
        {"loss_weight": 0.5},
    ],
    ids=str,
)
def test_a_flag_that_is_not_understood_is_refused_by_name(file, flag):
    with pytest.raises(GradgateError, match=f'in turn 2 of "messages", "{next(iter(flag))}"'):
        rows_of(file(retried(**flag)))


def test_a_turns_other_keys_are_ignored(file):
    rest = {"timestamp": 0, "mask": None, "glossary": 1, "training_source": "web", "score": 0}
    assert marked(file(retried(**rest))) == marked(file(retried()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", [*FALSE, -1], ids=repr)
def test_a_label_of_false_is_refused_however_it_is_spelled(file, kind, value):
    path = file(QA | {"label": value}, kind=kind)
    with pytest.raises(GradgateError, match=r'"label" marks this reply .* --columns label='):
        rows_of(path)
    assert turns_of(path, "label=") == [messages(*HI)]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_label_of_true_is_trained(file, kind):
    rows = (QA | {"label": value} for value in [*TRUE, None])
    assert turns_of(file(*rows, kind=kind)) == [messages(*HI)] * (len(TRUE) + 1)


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
@pytest.mark.parametrize("key", ["train", "Loss", "weight"])
@pytest.mark.parametrize("row", [QA, {"text": "Hi"}])
def test_a_row_that_is_flagged_false_is_left_out_and_counted(file, kind, key, row):
    path = file(*(row | {key: value} for value in [*FALSE, *TRUE]), kind=kind)
    with pytest.warns(UserWarning, match=f"Left out {len(FALSE)} of .* as marked not to train"):
        assert len(rows_of(path)) == len(TRUE)
    assert len(rows_of(path, f"{key}=")) == len(FALSE) + len(TRUE)


@pytest.mark.parametrize("flag", [{"weight": 0.5}, {"loss_mask": [0, 1]}])
def test_a_conversations_own_flag_is_0_or_1(file, flag):
    with pytest.raises(GradgateError, match="can only be 0 or 1; if it means something else"):
        rows_of(file(QA | flag))


THOUGHT = [chatml("user", "Hi", "assistant", "<think>Hm</think>Ho")]


@pytest.mark.parametrize(
    "row",
    [
        QA | {"reasoning": "Hm"},
        QA | {"Complex_CoT": "Hm", "reasoning": None},
        QA | {"thinking": "<think>\nHm\n</think>"},
        {"instruction": "Hi", "output": "Ho", "reasoning_content": "Hm"},
        {"prompt": "Hi", "completion": "Ho", "reasoning": "Hm"},
        {"messages": messages(*HI), "reasoning": "Hm"},
        {"question": "Hi", "answer": "<think>Hm</think>Ho", "reasoning": "Hm"},
        {"question": "Hi", "answer": "<think>Hm</think>Ho", "reasoning": "on"},
        QA | {"reasoning": "low", "thinking": "Hm"},
    ],
)
def test_a_column_gives_the_reply_its_reasoning(file, row):
    assert marked(file(row), THINKING) == THOUGHT


@pytest.mark.parametrize("kind", KINDS)
def test_columns_name_the_reasoning_or_leave_it_out(file, kind):
    [[_, reply]] = turns_of(file(QA | {"Why": "Hm", "cot": "Ah"}, kind=kind), "reasoning=why")
    assert reply["reasoning_content"] == "Hm"
    assert turns_of(file(QA | {"thinking": "Hm"}, kind=kind), "reasoning=") == [messages(*HI)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("value", ["none", "Disabled", "minimal", "N/A", "-", 7, 0.5], ids=repr)
def test_a_setting_or_a_score_is_no_reasoning(file, kind, value):
    assert turns_of(file(QA | {"reasoning": value}, kind=kind)) == [messages(*HI)]


@pytest.mark.parametrize(
    ("key", "row"),
    [
        ("thinking", QA | {"thinking": {"budget_tokens": 1024}}),
        ("cot", {"messages": messages(*HI, "user", "Why?"), "cot": "Because"}),
        ("history", QA | {"history": "A cough since Monday"}),
    ],
)
def test_a_column_that_means_something_else_is_named_with_the_way_out(file, key, row):
    with pytest.raises(GradgateError, match=f'"{key}".* give --columns {key}='):
        rows_of(file(row))
    assert turns_of(file(row), f"{key}=")[0][:2] == messages(*HI)


def test_two_reasonings_for_one_reply_are_refused(file):
    with pytest.raises(GradgateError, match='"reasoning" differs from the reasoning that'):
        rows_of(file({"question": "Hi", "answer": "<think>Ah</think>Ho", "reasoning": "Hm"}))


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Hi", "answer": ""},
        {"prompt": "Hi", "completion": " \n\xa0"},
        {"question": "Hi", "answer": "", "reasoning": "Hm"},
        {"messages": messages(*HI[:3], "<think>\n\n</think>\n\n")},
        {"messages": messages(*HI[:3], [])},
        {"prompt": messages(*HI, *HI[:2]), "completion": messages("assistant", "")},
    ],
)
def test_a_row_with_an_empty_reply_is_dropped_and_counted(file, row):
    with pytest.warns(UserWarning, match="Dropped 2 of 3 rows .* an empty reply, first in line 2"):
        assert marked(file(QA, row, row)) == [chatml(*HI)]
    with pytest.raises(GradgateError, match=r"No row of .* is left. Dropped 1 of 1 rows"):
        marked(file(row))


def test_an_empty_reply_among_others_is_not_trained(file):
    silence = ("user", "Well?", "assistant", "")
    rows = ({"messages": messages(*turns)} for turns in (silence + HI, HI + silence))
    with pytest.warns(UserWarning, match="line 1 and 1 more: an empty reply is not trained"):
        assert marked(file(*rows)) == [untrained(*silence) + chatml(*HI), chatml(*HI)]


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "a", "context": "b", "response": "c", "category": "qa"},
        {"instruction": "a", "context": "b", "output": "c", "input": ""},
        {"instruction": "a", "context": "b", "output": "c", "input": "b"},
        {"instruction": "a", "input": "b", "response": "c"},
        {"instruction": "a\n\nb", "context": "", "response": "c"},
        {"question": "a", "context": ["b"], "answer": "c"},
    ],
)
def test_a_context_follows_the_prompt(file, row):
    assert turns_of(file(row)) == [messages("user", "a\n\nb", "assistant", "c")]


def test_a_sheet_may_hold_train_flags_within_its_turns(tmp_path, file):
    with (sheet := tmp_path / "b.csv").open("w") as text:
        csv.writer(text).writerows([["messages"], [json.dumps(retried(train="no")["messages"])]])
    assert marked(sheet) == marked(write_rows(tmp_path / "b.jsonl", retried(weight=0)))
