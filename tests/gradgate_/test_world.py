"""The RWKV World tokenizer, and RWKV's form of a conversation."""

import json
import pickle
import re
from dataclasses import replace
from importlib.resources import files

import pytest

from gradgate import GradgateError
from gradgate.data.chat import fallbacks
from gradgate.data.chat.chat import Chat
from gradgate.data.rows.messages import Conversation
from gradgate.export.text_side import text_side
from gradgate.formats.huggingface.tokenizer_config import LEARNT_FALLBACK
from gradgate.generation.reading import Reader
from gradgate.generation.samples import Sample
from gradgate.generation.stops import Stops
from gradgate.models import Source, read_source
from gradgate.tokenization.tokenizer import ByteTokenizer, read_tokenizer, tokenizer_for
from gradgate.tokenization.world import END, world_vocabulary
from tests.gradgate_.chats import examples_of, marked, messages, tokenizer, write_rows
from tests.gradgate_.models import CHATML, QWEN3, RWKV7, random_weights
from tests.gradgate_.torch_files import write_pth

pytestmark = pytest.mark.filterwarnings("error")

WORLD = read_tokenizer("world")


def test_the_reference_ids(vectors):
    cases = json.loads((vectors / "world-tokenizer/expected.json").read_text())["cases"]
    assert [WORLD.encode(case["text"]).tolist() for case in cases] == [c["ids"] for c in cases]
    assert ["".join(WORLD.decode(case["ids"])) for case in cases] == [c["text"] for c in cases]


@pytest.mark.parametrize("text", ["   a", "a   ", "a\n\n\nb\n \n", "👩‍🔬 é\0", "<|endoftext|>"])
def test_text_takes_the_longest_tokens_and_comes_back(tmp_path, text, numbers):
    expected, ids = longest_tokens(text, numbers), WORLD.encode(text)
    assert ids.tolist() == expected
    assert "".join(WORLD.decode(ids)) == "".join(WORLD.spell(ids)) == text
    assert WORLD.widths(ids).sum() == len(text.encode())
    [document] = examples_of(write_rows(tmp_path / "a.jsonl", {"text": text}), None, WORLD)
    assert document.input_ids.tolist() == [*expected, 0]


def longest_tokens(text, numbers):
    ids, rest, most = [], text.encode(), max(map(len, numbers))
    while rest:
        token = next(rest[:n] for n in range(most, 0, -1) if rest[:n] in numbers)
        ids, rest = [*ids, numbers[token]], rest[len(token) :]
    return ids


def test_a_long_text_of_random_tokens_takes_the_longest(numbers, rng):
    tokens = list(numbers)
    text = b"".join(tokens[n] for n in rng.integers(len(tokens), size=5000)).decode(errors="ignore")
    assert WORLD.encode(text).tolist() == longest_tokens(text, numbers)


@pytest.fixture(scope="module")
def numbers():
    return {text: number for number, text in world_vocabulary().items()}


def test_ids_without_text_are_passed_over():
    assert "".join(WORLD.decode([98, 0, 65535, 99])) == "ab"


def test_it_is_the_default_only_for_rwkv_of_its_size():
    config = replace(RWKV7, vocab_size=65536)
    assert tokenizer_for(Source(config, {}), None).definition == "world"
    assert tokenizer_for(Source(config, {}, "world"), None).definition == "world"
    assert tokenizer_for(Source(config, {}, "bytes"), None).definition == "bytes"
    for other in (replace(config, vocab_size=50277), replace(QWEN3, vocab_size=65536)):
        with pytest.raises(GradgateError, match="comes without a tokenizer"):
            tokenizer_for(Source(other, {}), None)


def test_its_vocabulary_file_stands_for_it_and_no_other_does(tmp_path):
    text = (files("rwkv") / "rwkv_vocab_v20230424.txt").read_text("utf-8").encode()
    (tmp_path / "a.txt").write_bytes(text.replace(b"\n", b"\r\n"))
    assert read_tokenizer(str(tmp_path / "a.txt")).definition == "world"
    (tmp_path / "a.txt").write_bytes(text + b"65530 'more' 4\n")
    with pytest.raises(GradgateError, match="differs from rwkv_vocab_v20230424"):
        read_tokenizer(str(tmp_path / "a.txt"))


def test_a_conversation_takes_rwkvs_form(tmp_path):
    turns = messages("system", " S\r\n\r\nT", "user", "a\n\n\nb\n", "assistant", "c\n\nUser: d ")
    turns += messages("user", "Assistant: e", "assistant", "f")
    turns[-1]["reasoning_content"] = "Hm"
    assert marked(write_rows(tmp_path / "a.jsonl", {"messages": turns}), None, WORLD) == [
        "System: S\nT\n\nUser: a\nb\n\nAssistant:« c\n\nUser: d\n\n»"
        f"User: Assistant: e\n\nAssistant:« <think>\nHm\n</think>\nf\n\n{END}»"
    ]


def test_tool_use_takes_rwkvs_form(tmp_path):
    turns = messages("system", "S", "user", "Hi", "assistant", None, "tool", "1\n\n.", "tool", "2")
    turns[2]["tool_calls"] = [{"name": "f", "arguments": {"a": 1, "b": "é"}}, {"name": "g"}]
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    f = {"type": "function", "function": {"name": "f", "description": "F", "parameters": schema}}
    row = {"messages": turns + messages("assistant", "3"), "tools": [f, {"name": "g"}]}
    path = write_rows(tmp_path / "a.jsonl", row)
    expected = (
        "System: S\nTools:\n[\n"
        '{"name":"f","description":"F","arguments":{"a":{"type":"integer"}}},\n'
        '{"name":"g","arguments":{}}\n'
        "]\nReturn only a JSON function call.\n\nUser: Hi\n\n"
        'Assistant:« ```json\n{"name":"f","arguments":{"a":1,"b":"é"}}\n```\n'
        '```json\n{"name":"g","arguments":{}}\n```\n\n»'
        "User: Function output:\n1\n.\nFunction output:\n2\n\n"
        f"Assistant:« 3\n\n{END}»"
    )
    assert marked(path, None, WORLD) == [expected]
    exported = text_side(Source(replace(RWKV7, vocab_size=65536), {}), WORLD).templates
    assert marked(path, exported["default"], WORLD) == [expected]


def test_real_tool_calls_are_trained_and_their_results_are_not(data_folder):
    path = data_folder / "sharegpt-tools.json"
    for row, text in zip(json.loads(path.read_bytes()), marked(path, None, WORLD), strict=True):
        speakers = [turn["from"] for turn in row["conversations"]]
        trained = re.findall("«(.*?)»", text, re.DOTALL)
        assert len(trained) == speakers.count("gpt") + speakers.count("function_call")
        assert "".join(trained).count('```json\n{"name":') == speakers.count("function_call")
        assert "Function output:" not in "".join(trained)
        assert text.count("User: Function output:") == speakers.count("observation")


def test_a_run_remembers_the_tokenizer_and_the_form(train, cli, tmp_path):
    model = write_pth(tmp_path / "w.pth", random_weights(replace(RWKV7, vocab_size=65536)))
    data = write_rows(tmp_path / "a.jsonl", {"question": "Hi", "answer": "Ho"})
    assert "conversations take RWKV's form" in cli("data", data, "--model", model).out
    done = train("--model", model, "--data", data, "--steps", 1, "--batch-size", 1)
    assert "Chat   RWKV's form" in done.out
    source = read_source(tmp_path / "run")
    assert (source.tokenizer, source.model_files[LEARNT_FALLBACK]) == ("world", fallbacks.RWKV)


@pytest.mark.parametrize("ending", ["\n\nUser: more", f"\n\n{END}", END])
def test_a_reply_ends_at_the_next_turn_or_at_id_0(ending):
    chat, reply = Chat(WORLD, {}), "Type User: and\n\nwait."
    prompt = chat.prompt(messages("user", "What's 7×8?\n"))
    assert prompt == [24281, 59, 30031, 460, 290, 2485, 57, 64, 261, 5585, 41693, 59]
    sample = Sample(prompt, 0, 99, ids=WORLD.encode(f" {reply}{ending}").tolist())
    reader = Reader(sample, WORLD, Stops(chat.stop_ids, ends=tuple(chat.stop_texts)), is_reply=True)
    reader.read()
    assert (reader.completion.text, reader.completion.stopped) == (reply, True)


def test_chats_pickle_and_differ_in_fingerprint_whenever_their_ids_may():
    conversation = Conversation(messages("user", "Hi", "assistant", "Ho"))
    own = {"default": CHATML}
    vocabularies = [WORLD, ByteTokenizer(), tokenizer(), tokenizer(bos=True)]
    chats = [Chat(each, templates) for each in vocabularies for templates in ({}, own)]
    chats.append(Chat(WORLD, own, tokens={"bos_token": "<s>"}))
    assert len({chat.fingerprint for chat in chats}) == len(chats)
    for chat in chats:
        expected = chat.fingerprint, chat.render(conversation), chat.prompt(conversation.messages)
        copy = pickle.loads(pickle.dumps(chat))
        got = copy.fingerprint, copy.render(conversation), copy.prompt(conversation.messages)
        assert got == expected
