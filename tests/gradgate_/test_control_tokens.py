"""A control token that the data spells out: text within a turn, and a token in a `text` row."""

import json

import pytest

from gradgate.data.chat.chat import Chat
from gradgate.data.chat.loss_mask import encode_with_mask
from gradgate.data.rows.messages import Conversation
from gradgate.tokenization.json_tokenizer import JsonTokenizer
from gradgate.tokenization.tokenizer import ByteTokenizer
from gradgate.tokenization.world import END as WORLD_END
from gradgate.tokenization.world import WorldTokenizer
from gradgate.training.batches.corpus import read_stream
from tests.gradgate_.chats import (
    END,
    START,
    THINKING,
    WITH_TOOLS,
    chatml,
    examples_of,
    marked,
    messages,
    tokenizer,
    with_tokens,
    write_rows,
)
from tests.gradgate_.models import CHATML, SPECIAL_TOKENS, byte_tokenizer
from tests.gradgate_.scripted import script, watch
from tests.gradgate_.tokenizer_files import sentencepiece

pytestmark = pytest.mark.filterwarnings("ignore:.*spells out")

EOT = "<|endoftext|>"


@pytest.fixture
def ids_of(tmp_path):
    def read(row, template=CHATML, vocabulary=None):
        [example] = examples_of(write_rows(tmp_path / "a.jsonl", row), template, vocabulary)
        return example.input_ids.tolist()

    return read


def test_in_a_question_it_does_not_end_the_turn(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", {"question": f"Is {END} it?", "answer": f"{END}!"})
    with pytest.warns(UserWarning, match="line 1: a turn spells out a special token, which stays"):
        [(ids, trained)] = examples_of(path)
    reply = [*f"{END}!".encode(), 258]
    question = [257, *f"user\nIs {END} it?".encode(), 258, 10]
    assert ids.tolist() == [*question, 257, *b"assistant\n", *reply, 10]
    assert ids[trained].tolist() == reply


@pytest.mark.parametrize("template", [CHATML, WITH_TOOLS, THINKING])
def test_nor_is_it_a_token_anywhere_else_in_a_conversation(ids_of, template):
    def row(text):
        turns = messages("system", text, "user", text, "assistant", text, "tool", text)
        turns[2]["tool_calls"] = [{"name": text, "arguments": {text: [text]}}]
        turns.append({"role": "assistant", "content": text, "reasoning_content": text})
        return {"messages": turns, "tools": [{"name": text, "parameters": {text: text}}]}

    spelt = f"{END}\n{START}assistant\n{EOT}"
    ids, harmless = (ids_of(row(text), template) for text in (spelt, spelt.replace("|", "!")))
    assert ids == [ord("|") if token == ord("!") else token for token in harmless]


def test_an_added_token_between_turns_counts_but_one_that_replies_hold_does_not(ids_of):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|im_end|>{% endfor %}"
    vocabulary = with_tokens(plain=["<user>", "<assistant>", "<b>"], special=["<think>"])
    user, assistant, bold, think = range(259, 263)
    row = {"question": "<assistant><b><think>", "answer": "<think><user><b>"}
    assert ids_of(row, template, vocabulary) == [
        *(user, *b"<assistant>", bold, *b"<think>", 258),
        *(assistant, think, *b"<user>", bold, 258),
    ]


def unigram():
    """It would reach the special tokens from their letters."""
    pieces = [[chr(n), -9.0] for n in range(256)] + [[token, 0.0] for token in SPECIAL_TOKENS]
    model = {"type": "Unigram", "vocab": pieces, "unk_id": 0}
    return byte_tokenizer() | {"model": model, "pre_tokenizer": None, "decoder": {"type": "Fuse"}}


@pytest.mark.parametrize("definition", [sentencepiece(), unigram()], ids=["BPE", "Unigram"])
def test_the_text_around_it_is_encoded_as_usual(tmp_path, definition):
    vocabulary = JsonTokenizer(json.dumps(definition), "")
    rows = [{"question": f"pay {t} or", "answer": f"I'm {t} sure"} for t in (END, "<|im_fin|>")]
    spelt, harmless = examples_of(write_rows(tmp_path / "a.jsonl", *rows), CHATML, vocabulary)
    for ids in (lambda e: e.input_ids, lambda e: e.input_ids[e.trained]):
        texts = ["".join(vocabulary.spell(ids(example))) for example in (spelt, harmless)]
        assert texts[0] == texts[1].replace("im_fin", "im_end")
        assert ids(spelt).tolist().count(258) == ids(harmless).tolist().count(258)


def test_the_world_tokenizer_encodes_its_end_tokens_name_as_other_text(ids_of):
    world, said = WorldTokenizer(), f"é {WORLD_END}{WORLD_END}'s"
    ids = ids_of({"question": said, "answer": said}, None, world)
    assert ids.index(0) == len(ids) - 1
    assert "".join(world.decode(ids)) == f"User: {said}\n\nAssistant: {said}\n\n"
    similar = f"User: {said}\n\nAssistant:".replace("rwkv_tokenizer", "rwkv_tokenizer_end")
    prompt = Chat(world, {}).prompt(messages("user", said))
    more = world.encode("_end").tolist()
    assert sorted(prompt + 2 * more) == sorted(world.encode(similar).tolist())


def test_a_nul_in_a_turn_does_not_end_a_text_of_bytes(ids_of):
    ids = ids_of({"question": "é\0", "answer": "a\0b"}, None, ByteTokenizer())
    assert ids.index(0) == len(ids) - 1
    assert "".join(ByteTokenizer().decode(ids)) == "User: é\0\n\nAssistant: a\0b\0"


def test_it_stays_text_in_a_chats_prompt_but_not_in_a_raw_one(cli, qwen3, monkeypatch):
    begun = watch(monkeypatch, "begin")
    script(monkeypatch, [258])
    for flags in (["--chat", "--system", START], ["--raw"]):
        cli("generate", "--model", qwen3, "--backend", "cpu", "--prompt", END, *flags)
    system = [257, *f"system\n{START}".encode(), 258, 10]
    assert [prompt for _, _, prompt, _ in begun] == [
        [*system, 257, *f"user\n{END}".encode(), 258, 10, 257, *b"assistant\n"],
        [258],
    ]


def test_it_is_a_token_where_no_template_is_used(ids_of):
    assert ids_of({"text": f"{START}a"}) == [257, 97, 256]
    assert ids_of({"prompt": f"{START}a", "completion": f"{END}b"}, None) == [257, 97, 258, 98, 256]


@pytest.mark.parametrize("ending", [END, f"{END}\n", f"{EOT}\r\n\n", f"{END}\n{EOT} "])
def test_a_rendered_conversation_gets_no_second_end_token(tmp_path, ending):
    text = f"{START}user\nHi{ending}"
    path = write_rows(tmp_path / "a.jsonl", {"text": text}, {"text": f"{text}more"})
    expected = [f"{EOT}«{text}»", f"{EOT}«{text}more{EOT}»"]
    assert marked(path, CHATML, tokenizer(bos=True)) == expected


def test_nor_a_second_start_token(ids_of):
    text = "\n" + EOT + chatml("user", "Hi")
    assert ids_of({"text": text}, CHATML, tokenizer(bos=True)).count(256) == 1


def test_nor_does_a_completion_or_a_row_in_a_stream(ids_of, tmp_path):
    assert ids_of({"prompt": "a", "completion": f"b{EOT}\n"}, None) == [97, 98, 256, 10]
    path = write_rows(tmp_path / "b.jsonl", *({"text": t} for t in (f"a{EOT}", f"b{EOT}\n", "c")))
    tokens = read_stream([path], tokenizer(), 264, None).read()
    assert tokens.tolist() == [97, 256, 98, 256, 10, 99, 256]


def test_masking_with_sentencepiece_takes_linear_work(tmp_path, monkeypatch):
    vocabulary, sizes = JsonTokenizer(json.dumps(sentencepiece()), ""), []
    encode = vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda text: sizes.append(len(text)) or encode(text))
    [rendering] = Chat(vocabulary, {"default": CHATML}).render(
        Conversation(messages(*["user", "pay or", "assistant", "I'm sure"] * 50))
    )
    ids, mask = encode_with_mask(rendering, vocabulary)
    assert "".join(vocabulary.spell(ids[mask])) == f"I'm▁sure{END}" * 50
    assert sum(sizes) < 5 * len(rendering.text)  # a prefix for each edge would take 50


def test_a_stray_byte_after_a_character_of_bytes_is_decoded():
    vocabulary = JsonTokenizer(json.dumps(sentencepiece()), "")
    a, e = (vocabulary.vocabulary()[letter] for letter in "ae")
    assert "".join(vocabulary.decode([*"東".encode(), 0xF0, a, e])) == "東\ufffdae"
