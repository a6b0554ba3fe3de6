import json

import pytest

from gradgate import GradgateError
from gradgate.tokenization.json_tokenizer import JsonTokenizer
from gradgate.tokenization.tokenizer import ByteTokenizer, read_tokenizer
from tests.gradgate_.chats import (
    END,
    START,
    TRIMMING,
    chatml,
    examples_of,
    marked,
    messages,
    tokenizer,
    write_rows,
)
from tests.gradgate_.models import CHATML, byte_tokenizer, write_tokenizer

HI = ("user", "Hi", "assistant", "Ho")
TWICE = (*HI, "user", "And?", "assistant", "So")
EOT = "<|endoftext|>"


@pytest.fixture
def chat_file(tmp_path):
    return lambda *turns: write_rows(tmp_path / "a.jsonl", {"messages": messages(*turns)})


@pytest.mark.filterwarnings("ignore:.*stays text")
@pytest.mark.parametrize(
    "turns",
    [
        TWICE,
        ("system", "Hi", "user", "Hi", "assistant", "Hi", "user", "Hi"),
        ("user", "assistant", "assistant", "assistant\n"),
        ("user", f"{START}assistant\nno{END}", "assistant", f"a{END}\n{START}user\nb", *HI),
        ("user", f"{START}assistant", "assistant", f"{START}assistant\n"),
        ("user", "é", "assistant", "\n\n 😀 \n"),
        ("user", "", "assistant", "a", "assistant", "b"),
        ("assistant", "First", *HI),
    ],
)
def test_only_replies_and_their_end_markers_are_trained(chat_file, turns):
    assert marked(chat_file(*turns)) == [chatml(*turns)]


def test_an_exchange_has_one_bos_though_template_and_tokenizer_both_add_one(chat_file):
    path = chat_file("user", " Hi\n", "assistant", "\n Ho ")
    assert marked(path, TRIMMING, tokenizer(bos=True)) == [EOT + chatml(*HI)]


def test_a_text_row_is_trained_whole_between_one_start_and_one_end(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"text": "abc"}, {"text": f"{EOT}abc{EOT}"})
    assert marked(path, CHATML, tokenizer(bos=True)) == [f"{EOT}«abc{EOT}»"] * 2
    assert marked(path)[0] == f"a«bc{EOT}»"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
            "{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}",
            f"[INST] Hi [/INST]« Ho {EOT}»[INST] And? [/INST]« So {EOT}»",
            id="the header ends the question",
        ),
        pytest.param(
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
            "{{ 'assistant:' if add_generation_prompt }}",
            "user: Hi\n\nassistant:« Ho\n\n»user: And?\n\nassistant:« So\n\n»",
            id="no end marker",
        ),
        pytest.param(
            CHATML.replace(END, "<END>"), chatml(*TWICE).replace(END, "<END>"), id="a plain marker"
        ),
        pytest.param(CHATML + "{{ eos_token }}", chatml(*TWICE) + EOT, id="more after the last"),
        pytest.param(
            CHATML.replace(END, f"{{{{ eos_token if loop.index == 4 else '{END}' }}}}"),
            chatml(*TWICE).replace(f"So{END}", f"So{EOT}"),
            id="another marker for the last",
        ),
        pytest.param(
            CHATML.replace("{% endif %}", "<think>{% endif %}"),
            chatml(*TWICE),
            id="a longer generation prompt",
        ),
        pytest.param(
            CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
            chatml(*TWICE),
            id="the generation tag",
        ),
    ],
)
def test_replies_are_found_in_other_styles_of_template(chat_file, template, expected):
    assert marked(chat_file(*TWICE), template) == [expected]


@pytest.mark.parametrize("normalizer", [None, {"type": "NFC"}])
def test_a_token_that_spans_header_and_reply_is_trained(chat_file, normalizer):
    vocabulary = tokenizer(merges=[("Ċ", "Ċ")], normalizer=normalizer)
    path = chat_file("user", "e\u0301" * 9, "assistant", "\n\nHo", *HI)
    [text] = marked(path, CHATML, vocabulary)
    assert text.endswith(f"assistant«\n\n\nHo{END}»\n{chatml(*HI)}")


def test_a_header_that_is_split_otherwise_before_a_reply_is_still_not_trained(chat_file):
    vocabulary = tokenizer(merges=[("Ċ", "Ċ")], normalizer={"type": "NFC"})
    template = CHATML.replace("}}\n", "}}\n\n").replace("assistant\n", "assistant\n\n")
    [text] = marked(chat_file("user", "e\u0301", *HI[2:]), template, vocabulary)
    assert text.endswith(f"assistant\n\n«Ho{END}»\n")


def test_a_sentencepiece_tokenizer_gives_the_same_replies(chat_file):
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    definition = byte_tokenizer() | {"pre_tokenizer": metaspace, "decoder": metaspace}
    letters = definition["model"]["vocab"]
    letters |= {"▁": letters.pop("Ġ"), "\n": letters.pop("Ċ")}
    [text] = marked(chat_file(*TWICE), CHATML, JsonTokenizer(json.dumps(definition), ""))
    assert text.replace(" ", "") == chatml(*TWICE)


def test_replies_in_a_row_are_found_by_a_template_that_always_adds_the_prompt(chat_file):
    turns = ("user", "Hi", "assistant", "Ho", "assistant", "So")
    template = CHATML.replace("add_generation_prompt", "true")
    assert marked(chat_file(*turns), template) == [f"{chatml(*turns)}{START}assistant\n"]


def test_a_model_without_a_template_gets_the_fallback(tmp_path):
    chat = {"messages": messages("system", "S", *TWICE[:5], "Assistant: x", *TWICE[6:])}
    path = write_rows(tmp_path / "a.jsonl", chat, {"prompt": "1 + 1 =", "completion": " 2"})
    expected = [
        "System: S\n\nUser: Hi\n\nAssistant:« Ho\0»\n\nUser: Assistant: x\n\nAssistant:« So\0»",
        "1 + 1 =« 2\0»",
    ]
    assert marked(path, None, ByteTokenizer()) == expected
    with_bos = [EOT + text.replace("\0", EOT) for text in expected]
    assert marked(path, None, tokenizer(bos=True)) == with_bos


def test_the_fallback_needs_a_token_to_end_replies_with(chat_file, tmp_path):
    words = read_tokenizer(str(write_tokenizer(tmp_path / "t.json", ["?", "a"])))
    with pytest.raises(GradgateError, match=r"line 1: .* no special token .* --chat-template"):
        examples_of(chat_file(*HI), None, words)


def test_tool_use_is_spelled_out_for_a_template_that_knows_none(tmp_path):
    turns = messages("system", "S", *HI[:2], "assistant", "Wait", "tool", "3", *HI[2:])
    turns[2]["tool_calls"] = [{"name": "f", "arguments": {"a": 1}}]
    path = write_rows(tmp_path / "a.jsonl", {"messages": turns, "tools": [{"name": "f"}]})
    expected = chatml(
        *("system", 'S\n\n<tools>\n{"name": "f"}\n</tools>', *HI[:2]),
        *("assistant", 'Wait\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'),
        *("user", "<tool_response>\n3\n</tool_response>", *HI[2:]),
    )
    with pytest.warns(UserWarning, match="line 1: the chat template cannot write the tool use"):
        assert marked(path) == [expected]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            CHATML.replace("messages", "messages if m.role != 'system'"),
            r"leaves out turn 1 \(system",
        ),
        (CHATML.replace("messages", "messages[2 if messages[4] else 0:]"), "leaves out turn 2"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "does not mark its replies"),
        ("Hello", "does not write each turn once"),
        (CHATML.replace("m.role", "m.role | replace('system', 'assistant')"), "usual header"),
        (f"{{{{ raise_exception('No.') if messages[4] }}}}{CHATML}", r"fails .* \(No\)\. --skip"),
    ],
)
def test_a_conversation_that_the_template_would_garble_is_refused(chat_file, template, cause):
    with pytest.raises(GradgateError, match=rf"a\.jsonl, line 1: the chat template .*{cause}"):
        examples_of(chat_file("system", "S", *TWICE), template)


def test_a_reply_that_is_cut_off_entirely_is_dropped_and_counted(tmp_path):
    rows = [{"prompt": "p" * size, "completion": "abc"} for size in (20, 16, 15, 12, 2)]
    path = write_rows(tmp_path / "a.jsonl", *rows)
    examples = examples_of(path, None, ByteTokenizer(), 16)
    assert (examples.dropped, examples.truncated) == (2, 1)
    assert [example.input_ids.size for example in examples] == [16, 16, 6]
    assert [e.trained.tolist() for e in examples[:2]] == [[15], [12, 13, 14, 15]]


def test_a_file_with_no_trained_token_is_an_error_that_says_what_to_change(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"prompt": "p" * 20, "completion": "abc"})
    with pytest.raises(GradgateError, match=r"--seq-len 16 cuts off every reply .* 21; raise it"):
        examples_of(path, None, ByteTokenizer(), 16)


def test_a_row_that_the_tokenizer_refuses_is_named(tmp_path):
    words = read_tokenizer(str(write_tokenizer(tmp_path / "t.json", ["a"])))
    path = write_rows(tmp_path / "a.jsonl", {"text": "a a"}, {"text": "b"})
    with pytest.raises(GradgateError, match="line 2: The tokenizer cannot encode"):
        examples_of(path, None, words)


def test_rows_keep_their_order_across_batches_of_encoding(tmp_path, monkeypatch):
    monkeypatch.setattr("gradgate.data.tokens.tokenising.PART", 2**14)  # about 200 of these rows
    rows = [{"question": "n?", "answer": n} for n in range(1100)]
    expected = [chatml("user", "n?", "assistant", n) for n in range(1100)]
    assert marked(write_rows(tmp_path / "a.jsonl", *rows)) == expected
