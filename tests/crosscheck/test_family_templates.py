"""Each family's stock template from trl, on its kind of tokenizer, against transformers."""

import random
import re
from typing import NamedTuple

import numpy as np
import pytest
import transformers

from gradgate import GradgateError
from gradgate.data.chat.chat import Chat
from gradgate.data.tokens.examples import read_examples
from gradgate.formats.huggingface.tokenizer_config import named_tokens
from gradgate.models import read_source
from gradgate.tokenization.tokenizer import read_tokenizer
from tests.crosscheck.family_tokenizers import FAMILIES, SCRAPS, write_family
from tests.crosscheck.test_templates import STOCK, tool_use
from tests.gradgate_.chats import UNCUT, messages, write_rows
from tests.gradgate_.exports import export, random_adapter
from tests.gradgate_.hub_folders import write_hub_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(stays text|plain turns)")


class Stock(NamedTuple):
    """A template's tokenizer, what opens and ends its replies, and what else it writes itself."""

    family: str
    headers: tuple[str, ...]
    ends: tuple[str, ...]
    takes: str = "system"


CHATML = ("<|im_start|>assistant\n",)
GEMMA4 = ("<|turn>model\n", "<tool_response|>"), ("<turn|>", "<|tool_response>")
MISTRAL = ("[/INST]", "[/TOOL_RESULTS]"), ("</s>",)
OLMO = CHATML, ("<|im_end|>", "<|endoftext|>")
ALL = "system calls reasoning"
TEMPLATES = {
    "qwen3_5_think": Stock("qwen3_5", CHATML, ("<|im_end|>",), f"{ALL} remarks"),
    "qwen3_5_nothink": Stock("qwen3_5", CHATML, ("<|im_end|>",), f"{ALL} remarks"),
    "gemma3": Stock("gemma3", ("<start_of_turn>model\n",), ("<end_of_turn>",)),
    "gemma4_v4": Stock("gemma4", *GEMMA4, "system calls"),
    "gemma4_v5": Stock("gemma4", *GEMMA4, ALL),
    "gemma4_v10": Stock("gemma4", *GEMMA4, ALL),
    "mistral": Stock("mistral_v1", *MISTRAL),
    "mistral_v2": Stock("mistral_v1", *MISTRAL),
    "mistral_7b_v0_3": Stock("mistral_v3", *MISTRAL, "system calls"),
    "mistral_nemo": Stock("tekken", *MISTRAL, "system calls"),
    "mistral_medium_3_5": Stock("tekken", *MISTRAL, f"{ALL} remarks"),  # in Ministral 3's format
    "phi3": Stock("phi3", ("<|assistant|>\n",), ("<|end|>",)),
    "phi3_5": Stock("phi3", ("<|assistant|>\n",), ("<|end|>",)),
    "phi4": Stock("phi4", ("<|im_start|>assistant<|im_sep|>",), ("<|im_end|>",)),
    "phi4_mini": Stock("phi4_mini", ("<|assistant|>",), ("<|end|>",)),
    "phi4_mini_reasoning": Stock("phi4_mini", ("<|assistant|>",), ("<|end|>",)),
    "olmo3_instruct": Stock("olmo3", *OLMO, "system calls remarks"),
    "olmo3_think": Stock("olmo3", *OLMO),
}
NO_THOUGHT = "<|channel>thought\n<channel|>"
ROWS = 25
every_template = pytest.mark.parametrize("both", TEMPLATES, indirect=True)


class Both:
    """A model's folder, as transformers and as gradgate read it."""

    def __init__(self, folder, name):
        self.stock, self._path = TEMPLATES[name], folder / "rows.jsonl"
        write_family(folder, FAMILIES[self.stock.family])
        template = (STOCK / f"{name}.jinja").read_text("utf-8")
        (folder / "chat_template.jinja").write_text(template, "utf-8")
        self.theirs = transformers.AutoTokenizer.from_pretrained(folder)
        files = {"tokenizer_config.json": (folder / "tokenizer_config.json").read_text()}
        self.ours = read_tokenizer(str(folder / "tokenizer.json"), files)
        self.chat = Chat(self.ours, {"default": template}, "", named_tokens(files))

    def examples(self, row):
        return list(read_examples([write_rows(self._path, row)], self.ours, self.chat, UNCUT))

    def replies(self, row):
        """For each run of trained tokens, the ids before it and its own."""
        return [
            (ids[: run[0]].tolist(), ids[run].tolist())
            for ids, trained in self.examples(row)
            for run in np.split(trained, np.flatnonzero(np.diff(trained) > 1) + 1)
        ]

    def spell(self, ids):
        return "".join(self.ours.spell(ids))

    def text(self, turns, tools=None, is_prompt=False, **variables):
        return self.theirs.apply_chat_template(
            turns, tools, add_generation_prompt=is_prompt, tokenize=False, **variables
        )

    def expected(self, turns, tools, **variables):
        """transformers' prompt for the last turn, and what it writes of that turn.

        Both are ids, parted by the library's offsets, once for each marker that may end the turn.
        """
        prompt = self.text(turns[:-1], tools, True, **variables)
        context, prefill = self._after_last_header(prompt)
        _, rest = self._after_last_header(self.text(turns, tools, **variables))
        ends = "|".join(map(re.escape, self.stock.ends))
        reply, end = re.match(f"(.*?)({ends})", rest, re.DOTALL).groups()
        reply = prefill + reply if prefill == NO_THOUGHT else reply
        for marker in self.stock.ends if self.stock.family == "olmo3" else [end]:
            encoded = self.theirs(
                context + reply + marker, add_special_tokens=False, return_offsets_mapping=True
            )
            ids, spans = encoded["input_ids"], encoded["offset_mapping"]
            header = sum(stop <= len(context) for _, stop in spans)
            if "r" in FAMILIES[self.stock.family].strips:  # the header swallows spaces after it
                header = sum(start < len(context) for start, _ in spans)
            yield ids[:header], ids[header:]

    def _after_last_header(self, text):
        at = max(text.rfind(h) + len(h) for h in self.stock.headers if h in text)
        return text[:at], text[at:]


@pytest.fixture(scope="module")
def both(request, tmp_path_factory):
    return Both(tmp_path_factory.mktemp(request.param), request.param)


def conversation(rng, takes):
    """It has what the template writes itself, and else any reasoning within its replies."""

    def text():
        pieces = [*rng.choices(SCRAPS, k=rng.choice([0, 2, 6])), str(rng.randrange(10**6))]
        return "".join(rng.sample(pieces, len(pieces)))

    def reply(content, **more):
        if reasons and rng.random() < 0.7 and "reasoning" in takes:
            more["reasoning_content"] = text()
        return {"role": "assistant", "content": content, **more}

    turns = messages("system", text()) * ("system" in takes and rng.random() < 0.5)
    has_tools, reasons = "calls" in takes and rng.random() < 0.5, rng.random() < 0.5
    for _ in range(rng.randint(1, 3)):
        turns += messages("user", text())
        for _ in range(rng.randrange(3) if has_tools else 0):
            ids = [str(rng.randrange(10**8, 10**9)) for _ in range(rng.randint(1, 2))]
            functions = [{"name": f"look{n}", "arguments": {"for": text(), "n": 2}} for n in (0, 1)]
            pairs = zip(ids, functions, strict=False)
            calls = [{"id": each, "type": "function", "function": f} for each, f in pairs]
            turns.append(reply(text() * ("remarks" in takes), tool_calls=calls))
            turns += [{"role": "tool", "content": text(), "tool_call_id": each} for each in ids]
        turns.append(reply(text()))
    schema = {"type": "object", "properties": {"for": {"type": "string", "description": text()}}}
    function = {"name": "look0", "description": text(), "parameters": schema}
    tools = [{"type": "function", "function": function}] if has_tools else None
    return {"messages": turns, "tools": tools}


@every_template
def test_each_reply_is_trained_once_with_the_ids_of_transformers_after_its_prompt(both):
    rng = random.Random(0)
    for _ in range(ROWS):
        row = conversation(rng, both.stock.takes)
        turns, tools = row["messages"], row["tools"]
        variables = {"enable_thinking": True} if "reasoning_content" in str(turns) else {}
        ends = [n + 1 for n, turn in enumerate(turns) if turn["role"] == "assistant"]
        found = both.replies(row)
        assert len(found) == len(ends), row
        for end in ends:
            expected = [*both.expected(turns[:end], tools, **variables)]
            assert sum(found.count(each) for each in expected) == 1, (row, end)

        # Only what moves or is prefilled makes the longest example differ from the whole text.
        whole = both.text(turns, tools, **variables)
        if whole.startswith(both.text(turns[:-1], tools, True, **variables)):
            ids = both.theirs.encode(whole, add_special_tokens=False)
            assert both.examples(row)[-1].input_ids.tolist() == ids, row


@every_template
@pytest.mark.parametrize("thinking", [None, False, True])
def test_prompts_and_stop_tokens(both, thinking):
    rng, variables = random.Random(1), {} if thinking is None else {"enable_thinking": thinking}
    for _ in range(5):
        asked = conversation(rng, both.stock.takes)["messages"][:-1]
        theirs = both.theirs.apply_chat_template(asked, add_generation_prompt=True, **variables)
        assert both.chat.prompt(asked, thinking) == theirs["input_ids"]
    stops = {*both.stock.ends, both.theirs.eos_token}
    assert both.chat.stop_ids == {*both.theirs.convert_tokens_to_ids([*stops])}
    assert not both.chat.stop_texts


@every_template
def test_control_tokens_in_the_data_stay_text(both):
    def controls_in(text):
        row = tool_use(text)
        row["tools"][0]["function"]["description"] = text
        row["messages"][:1] = messages("system", text, "user", text)
        row["messages"][3]["content"] = text
        row["messages"][2]["tool_calls"][0]["function"]["arguments"] = {"port": text}
        row["messages"][4]["reasoning_content"] = text
        return [[n for n in part if n in controls] for reply in both.replies(row) for part in reply]

    spelt = FAMILIES[both.stock.family].special.split()
    spelt += [token for token in ("<|tool|>", "<functions>") if token in both.ours.added]
    spelt = [token for token in spelt if "channel" not in token]  # which the template cuts
    controls = {both.ours.added[token] for token in spelt}
    assert controls_in(f"a {' '.join(spelt)} b") == controls_in("a b")


@every_template
def test_nothing_is_dropped_whatever_the_template_has_no_place_for(both):
    row = tool_use("Remark.", ports=("Oban", "Wick"))
    row["messages"].insert(0, *messages("system", "Rules."))
    row["messages"][2]["reasoning_content"] = "First."
    row["messages"][-1]["content"] = "<think>\nSecond.\n</think>\n\nAt two."
    (prompt, calls), (results, answer) = (map(both.spell, reply) for reply in both.replies(row))
    assert all(text in prompt for text in ("Rules.", "High tide.", "When?"))
    assert re.search(r"First\..*Remark\..*tide.*Oban.*tide.*Wick", calls, re.DOTALL)
    assert min(results.count("Oban"), results.count("Wick")) >= 2  # in its call and its result
    tags = {"gemma4": ("<|channel>thought", "<channel|>")}.get(both.stock.family)
    tags = ("[THINK]", "[/THINK]") if "[THINK]" in both.theirs.chat_template else tags
    opening, closing = map(re.escape, tags or ("<think>", "</think>"))
    for reply, thought in ((calls, "First."), (answer, "Second.")):
        assert re.match(rf"\s*{opening}\s*{thought}\s*{closing}", reply)
    assert answer.endswith(tuple(f"At two.{end}" for end in both.stock.ends))


@pytest.mark.parametrize(
    ("both", "key"), [("phi4_mini", "tools"), ("olmo3_think", "functions")], indirect=["both"]
)
def test_tools_go_where_the_system_turn_takes_them(both, key):
    turns = messages("system", "Rules.", "user", "When?", "assistant", "At two.")
    [example] = both.examples({"messages": turns, "tools": [{"name": "tide"}]})
    turns[0][key] = '[{"name": "tide"}]'
    assert example.input_ids.tolist() == both.theirs.apply_chat_template(turns)["input_ids"]
    assert both.examples({"messages": turns})[0].input_ids.tolist() == example.input_ids.tolist()


@pytest.mark.parametrize(
    ("both", "turns", "cause"),
    [
        ("gemma3", ("user", "a", "user", "b"), "roles must alternate"),
        ("gemma4_v5", ("user", "a", "assistant", "b"), "between its usual header and end marker"),
        ("gemma4_v5", ("user", "a", "tool", "b"), r"leaves out turn 2 \(tool\)"),
        ("gemma4_v5", ("user", "a", "assistant", "b<channel|>", "user", "c"), "acts on it"),
        ("mistral", ("user", "a", "system", "b"), "Only user and assistant roles"),
        ("qwen3_5_think", ("user", "a", "system", "b"), "must be at the beginning"),
    ],
    indirect=["both"],
)
def test_what_a_template_cannot_write_is_refused(both, turns, cause):
    with pytest.raises(GradgateError, match=cause):
        both.examples({"messages": messages(*turns, "assistant", "z")})


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapters_folder_splits_text_as_the_run_did(tmp_path, family):
    """Only a config.json tells transformers not to trust the class that some families name."""
    ours = read_tokenizer(str(write_family(tmp_path, FAMILIES[family]) / "tokenizer.json"))
    base = write_hub_model(tmp_path / "base", "mistral", vocab_size=ours.vocab_size)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).replace(base / name)
    adapter = random_adapter(tmp_path / "adapter", read_source(base).config, base)
    folder = export(adapter, tmp_path / "out", format="peft")
    text = "".join(f"{x}{FAMILIES[family].special.split()[-1]}{x}." for x in SCRAPS)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)(text)
    assert theirs["input_ids"] == [*ours.start_of_text, *ours.encode(text)]
