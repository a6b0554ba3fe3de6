"""Our ids and masks against transformers, with the stock templates that trl ships."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import transformers
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from gradgate.data.chat.chat import Chat, chat_for, read_templates
from gradgate.data.tokens.examples import read_examples
from gradgate.formats.huggingface.tokenizer_config import chat_templates
from gradgate.models import read_source
from gradgate.tokenization.tokenizer import read_tokenizer, tokenizer_for
from tests.gradgate_.chats import UNCUT
from tests.gradgate_.models import SMOLLM2, edit_json, write_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(stays text|plain turns|empty)")

STOCK = Path(find_spec("trl").origin).parent / "chat_templates"

CHATML = ("<|im_start|>", "assistant\n", "<|im_end|>")
LLAMA3 = ("<|start_header_id|>", "assistant<|end_header_id|>\n\n", "<|eot_id|>")
# A turn's opening token, the rest of a reply's header, the end marker; and the calls a reply takes.
TEMPLATES = {
    "qwen3": (CHATML, 2),
    "qwen3_instruct_2507": (CHATML, 2),
    "qwen2_5": (CHATML, 2),
    "llama3": (LLAMA3, 0),
    "llama3_1": (LLAMA3, 1),
    "llama3_1_v2": (LLAMA3, 0),  # as first published: it always adds the generation prompt
    "llama3_2": (LLAMA3, 1),
}
BOS = "<|begin_of_text|>"
ROUND = ("system", "user", "assistant", "tool", "assistant")
SCRAPS = [
    *("Hello", "there", "assistant", "user", "42", "naïve", "cafe\u0301", "日本語", "😀", ".", '"'),
    *(" ", " ", "  ", "\n", "\n\n", "\t", "{{ 7 }}", "<tool_call>", "<|"),
]
# Added tokens, but not special ones.
DEEPSEEK = ["<｜User｜>", "<｜Assistant｜>"]  # noqa: RUF001
EOS = "<｜end▁of▁sentence｜>"  # noqa: RUF001
MISTRAL = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"]


def conversation(rng, most_calls, reasons):
    """With `reasons`, the last reply may have reasoning."""

    def text():
        return "".join(rng.choices(SCRAPS, k=rng.choice([0, 1, 3, 8])))

    def call():
        return {"type": "function", "function": {"name": "look", "arguments": {"for": text()}}}

    messages = [{"role": "system", "content": text()}] * (rng.random() < 0.4)
    with_tools = most_calls and rng.random() < 0.4
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        question = messages[-1]["content"]
        if with_tools and rng.random() < 0.7:
            calls = [call() for _ in range(rng.randint(1, most_calls))]
            remark = text() if most_calls > 1 else ""
            messages.append({"role": "assistant", "content": remark, "tool_calls": calls})
            messages += [{"role": "tool", "content": text()} for _ in calls]
        for _ in range(rng.choice([1, 1, 1, 2])):
            said = rng.choice([question, text(), text()])
            messages.append({"role": "assistant", "content": said if said.strip() else f"{said}."})
    if reasons and rng.random() < 0.3:
        messages[-1]["reasoning_content"] = f"Well, {text()}"
    tool = {"type": "function", "function": {"name": "look", "description": text()}}
    return {"messages": messages, "tools": [tool] if with_tools else None}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def folder(request, tmp_path_factory):
    """A tokenizer with both families' special tokens, NFC like Qwen's and a BOS like Llama's."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.decoder = decoders.ByteLevel() if request.param == "byte-level" else decoders.Fuse()
    if request.param == "byte-level":
        # Without a pattern to split by, tokens reach across the ends of headers all the time.
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(9, 127)), "é"]
    special = ["<unk>", BOS, CHATML[0], CHATML[2], LLAMA3[0], "<|end_header_id|>", LLAMA3[2]]
    special += [EOS, *MISTRAL]
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=special)
    rng = random.Random(0)
    tokenizer.train_from_iterator(("".join(rng.choices(SCRAPS, k=6)) for _ in range(3000)), trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", *DEEPSEEK])
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, 1)])

    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reply_positions(theirs, row, template, markers):
    """By other means than ours: the markers are known, and the library's offsets lead from
    characters to tokens."""
    opening, header, end = map(re.escape, markers)
    text = theirs.apply_chat_template(
        row["messages"], row["tools"], chat_template=template, tokenize=False
    )
    spans = [m.span(1) for m in re.finditer(f"{opening}{header}(.*?{end})", text, re.DOTALL)]
    assert len(spans) == sum(message["role"] == "assistant" for message in row["messages"])
    offsets = theirs(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [p for p, (a, b) in enumerate(offsets) if any(a < e and b > s for s, e in spans)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_match_transformers(tmp_path, folder, name):
    markers, most_calls = TEMPLATES[name]
    template = (STOCK / f"{name}.jinja").read_text("utf-8")
    rng = random.Random(name)
    rows = [conversation(rng, most_calls, name == "qwen3") for _ in range(200)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))

    file = str(folder / "tokenizer.json")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=file, bos_token=BOS)
    ours = read_tokenizer(file)
    chat = Chat(ours, read_templates(STOCK / f"{name}.jinja"))
    examples = read_examples([tmp_path / "rows.jsonl"], ours, chat, UNCUT)

    for row, example in zip(rows, examples, strict=True):
        ids = theirs.apply_chat_template(row["messages"], row["tools"], chat_template=template)
        assert example.input_ids.tolist() == ids["input_ids"], row
        assert example.trained.tolist() == reply_positions(theirs, row, template, markers), row
        assert ids["input_ids"].count(1) == (markers is LLAMA3)

        asked = row["messages"][:-1]
        prompt = theirs.apply_chat_template(
            asked, chat_template=template, add_generation_prompt=True
        )
        assert chat.prompt(asked) == prompt["input_ids"]
    assert chat.stop_ids == {theirs.convert_tokens_to_ids(markers[2])}


class Both:
    """A stock template, as transformers and as gradgate apply it."""

    def __init__(self, folder, name, path):
        file, self._path = str(folder / "tokenizer.json"), path
        self.theirs = transformers.PreTrainedTokenizerFast(
            tokenizer_file=file, bos_token=BOS, eos_token=EOS
        )
        self.theirs.chat_template = (STOCK / f"{name}.jinja").read_text("utf-8")
        self.ours = read_tokenizer(file)
        self.chat = Chat(self.ours, {"default": self.theirs.chat_template}, "", {"eos_token": EOS})

    def examples(self, *rows):
        self._path.write_text("\n".join(map(json.dumps, rows)))
        return list(read_examples([self._path], self.ours, self.chat, UNCUT))

    def replies(self, row):
        """For each run of trained tokens, the text before it and its own."""
        found = []
        for ids, trained in self.examples(row):
            for run in np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1):
                found.append((self.spell(ids[: run[0]]), self.spell(ids[run])))
        return found

    def spell(self, ids):
        return "".join(self.ours.spell(ids))

    def prompt(self, messages, tools=None):
        return self.theirs.apply_chat_template(
            messages, tools, add_generation_prompt=True, tokenize=False
        )


@pytest.fixture
def both(folder, tmp_path):
    return lambda name: Both(folder, name, tmp_path / "rows.jsonl")


only_bytes = pytest.mark.parametrize("folder", ["byte-level"], indirect=True)


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("qwen3", CHATML[2]),
        ("llama3_1", LLAMA3[2]),
        ("mistral_nemo", "[/INST]"),
        ("deepseek_r1_distill", DEEPSEEK[1]),
    ],
)
def test_a_control_token_within_turns_stays_text(both, name, token):
    def row(text):
        call = {"id": "a" * 9, "function": {"name": "look", "arguments": {"for": text}}}
        turns = [{"role": role, "content": f"a {text} b"} for role in ROUND]
        turns[2]["tool_calls"], turns[4]["reasoning_content"] = [call], text
        return {"messages": turns, "tools": [{"name": "look", "description": text}]}

    template = both(name)
    added = list(template.theirs.get_added_vocab().values())[1:]  # without <unk>
    spelt, harmless = (template.examples(row(text)) for text in (token, "word"))
    for one, other in zip(spelt, harmless, strict=True):
        for part in (lambda e: e.input_ids, lambda e: e.input_ids[e.trained]):
            assert [n for n in part(one) if n in added] == [n for n in part(other) if n in added]
            if template.ours.byte_level:
                assert template.spell(part(one)) == template.spell(part(other)).replace(
                    "word", token
                )


@only_bytes
@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill", "deepseekv3_v2"]
)
def test_each_reply_is_trained_once_with_its_reasoning_after_the_prompt_of_transformers(both, name):
    template, rng = both(name), random.Random(name)
    for _ in range(40):
        turns, expected = [], []
        for number in range(rng.randint(1, 7)):
            turns.append({"role": "user", "content": f"Q{number}"})
            thought = f"<think>\nR{number}\n</think>\n\n" if rng.random() < 0.5 else ""
            expected.append((template.prompt(turns), f"{thought}A{number}"))
            turns.append({"role": "assistant", "content": expected[-1][1]})
        found = sorted(template.replies({"messages": turns}), key=lambda reply: len(reply[0]))
        for (context, reply), (prompt, said) in zip(found, expected, strict=True):
            assert context.rstrip() == prompt.removesuffix("<think>\n").rstrip()
            assert re.fullmatch(f"(<think>\n\n</think>\n\n)?{said}<[^<]+>", reply.lstrip())


def tool_use(text=None, ports=("Oban",)):
    calls = [
        {"id": f"call_{port}", "type": "function", "function": {"name": "tide", "arguments": args}}
        for port in ports
        for args in [{"port": port}]
    ]
    results = [{"role": "tool", "content": port, "tool_call_id": f"call_{port}"} for port in ports]
    turns = [{"role": "user", "content": "When?"}]
    turns += [{"role": "assistant", "content": text, "tool_calls": calls}, *results]
    turns.append({"role": "assistant", "content": "At two."})
    tool = {"type": "function", "function": {"name": "tide", "description": "High tide."}}
    return {"messages": turns, "tools": [tool]}


@only_bytes
def test_llama_is_taught_only_its_own_syntax_for_calls(both):
    template = both("llama3_1")
    oban, wick = (f'{{"name": "tide", "parameters": {{"port": "{p}"}}}}' for p in ("Oban", "Wick"))
    for row, replies in [
        (tool_use(), [oban]),
        (tool_use("Let me look."), [f"Let me look.\n\n{oban}"]),
        (tool_use(ports=("Oban", "Wick")), [oban, wick]),
    ]:
        trained = [reply.lstrip() for _, reply in template.replies(row)]
        assert trained == [f"{reply}{LLAMA3[2]}" for reply in (*replies, "At two.")]


@only_bytes
@pytest.mark.parametrize("name", ["mistral_nemo", "mistral_7b_v0_3"])
@pytest.mark.parametrize("ports", [("Oban",), ("Oban", "Wick")])
def test_mistrals_calls_get_the_ids_of_transformers_once_their_own_ids_fit(both, name, ports):
    template, row = both(name), tool_use(ports=ports)
    (_, calls), (_, answer) = template.replies(row)
    assert answer.strip() == f"At two.{EOS}"
    made = json.loads(calls.removeprefix("[TOOL_CALLS]").removesuffix(EOS))
    assert all(re.fullmatch("[a-zA-Z0-9]{9}", call["id"]) for call in made)

    [example] = template.examples(row)
    for number, call in enumerate(made):
        row["messages"][1]["tool_calls"][number]["id"] = call["id"]
        row["messages"][2 + number]["tool_call_id"] = call["id"]
    ids = template.theirs.apply_chat_template(row["messages"], row["tools"])["input_ids"]
    assert example.input_ids.tolist() == ids


def test_additional_templates_are_those_that_transformers_saves(tmp_path):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(write_model(tmp_path))
    theirs.chat_template = {"default": "a", "tool_use": "b", "rag": "c"}
    theirs.save_pretrained(tmp_path)
    assert (tmp_path / "additional_chat_templates").is_dir()
    assert chat_templates(read_source(tmp_path).model_files) == theirs.chat_template


def test_tokens_that_only_the_config_lists_get_the_ids_of_transformers(tmp_path):
    listed = {"259": {"content": "<think>"}, "262": {"content": "<stop>", "special": True}}
    edit_json(
        write_model(tmp_path) / "tokenizer_config.json",
        added_tokens_decoder=listed,
        tokenizer_class="PreTrainedTokenizerFast",
    )
    text = "a <think>b<stop><|im_end|>"
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer_for(read_source(tmp_path), None).encode(text).tolist() == theirs.encode(text)


def test_the_smollm2_vector(tmp_path, vectors):
    cases = json.loads((vectors / "smollm2" / "expected.json").read_text())["conversations"]
    rows = [{"messages": case["messages"]} for case in cases]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    source = read_source(SMOLLM2)
    tokenizer = tokenizer_for(source, None)
    chat = chat_for(source, tokenizer)
    examples = read_examples([tmp_path / "rows.json"], tokenizer, chat, UNCUT)

    for case, example in zip(cases, examples, strict=True):
        assert example.input_ids.tolist() == case["input_ids"]
        assert example.trained.tolist() == case["assistant_positions"]
        asked = [message["role"] for message in case["messages"]].index("user") + 1
        assert chat.prompt(case["messages"][:asked]) == case["prompt_ids"]
