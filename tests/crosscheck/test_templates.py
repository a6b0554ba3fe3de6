"""Our ids and masks against transformers, with the stock templates that trl ships."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from gradgate.data.chat import Chat, chat_for, read_templates
from gradgate.data.examples import read_examples
from gradgate.sources import read_source
from gradgate.tokenizer import read_tokenizer, tokenizer_for
from tests.gradgate_.chats import UNCUT
from tests.gradgate_.models import SMOLLM2, edit_json, write_model

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves out the last reply's reasoning")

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
SCRAPS = [
    *("Hello", "there", "assistant", "user", "42", "naïve", "cafe\u0301", "日本語", "😀", ".", '"'),
    *(" ", " ", "  ", "\n", "\n\n", "\t", "{{ 7 }}", "<think>", "</think>", "<tool_call>"),
    *("".join(CHATML[:2]), CHATML[2], "".join(LLAMA3[:2]), LLAMA3[2]),
]


def conversation(rng, most_calls):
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
            messages.append(
                {"role": "assistant", "content": rng.choice([question, text(), text()])}
            )
            if rng.random() < 0.3:
                messages[-1]["reasoning_content"] = f"Well, {text()}"
    tool = {"type": "function", "function": {"name": "look", "description": text()}}
    return {"messages": messages, "tools": [tool] if with_tools else None}


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def folder(request, tmp_path_factory):
    """A tokenizer with both families' special tokens, NFC like Qwen's and a BOS like Llama's."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.NFC()
    if request.param == "byte-level":
        # Without a pattern to split by, tokens reach across the ends of headers all the time.
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(9, 127)), "é"]
    special = ["<unk>", BOS, CHATML[0], CHATML[2], LLAMA3[0], "<|end_header_id|>", LLAMA3[2]]
    trainer = trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, special_tokens=special)
    rng = random.Random(0)
    tokenizer.train_from_iterator(("".join(rng.choices(SCRAPS, k=6)) for _ in range(3000)), trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", None, [(BOS, 1)])

    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reply_positions(theirs, row, template, markers):
    """By other means than ours: the template's own markers are respelled in its source, so that
    none in the data can pass for one, and the library's offsets lead from characters to tokens."""
    opening, header, end = markers
    respelled = template.replace(opening, "\1" * len(opening)).replace(end, "\2" * len(end))
    text, telltale = (
        theirs.apply_chat_template(row["messages"], row["tools"], chat_template=t, tokenize=False)
        for t in (template, respelled)
    )
    assert len(text) == len(telltale)
    spans = [m.span(1) for m in re.finditer(f"\1{re.escape(header)}([^\2]*\2+)", telltale)]
    assert len(spans) == sum(message["role"] == "assistant" for message in row["messages"])
    offsets = theirs(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    return [p for p, (a, b) in enumerate(offsets) if any(a < e and b > s for s, e in spans)]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_and_masks_match_transformers(tmp_path, folder, name):
    markers, most_calls = TEMPLATES[name]
    template = (STOCK / f"{name}.jinja").read_text("utf-8")
    rng = random.Random(name)
    rows = [conversation(rng, most_calls) for _ in range(200)]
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
