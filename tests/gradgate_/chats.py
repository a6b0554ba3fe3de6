"""Small chat templates with the habits of the published ones, and a way to see what is trained."""

import json

from gradgate.data.chat import Chat
from gradgate.data.examples import read_examples
from gradgate.json_tokenizer import JsonTokenizer
from tests.gradgate_.models import CHATML, byte_tokenizer
from tests.gradgate_.tokenizer_files import ADDS_BOS

START, END = "<|im_start|>", "<|im_end|>"
UNCUT = 2**31 - 1  # a length that no example reaches

# Like Qwen3's: only the last reply keeps its reasoning, and gets an empty one if it has none.
THINKING = """\
{% for m in messages %}
    {% set thought, _, said = m.content.rpartition("</think>") %}
    {{- "<|im_start|>" ~ m.role ~ "\\n" -}}
    {% if m.role != "assistant" %}
        {{- m.content -}}
    {% elif loop.last %}
        {{- "<think>" ~ (m.reasoning_content or thought[7:]) ~ "</think>" ~ said -}}
    {% else %}
        {{- said -}}
    {% endif %}
    {{- "<|im_end|>\\n" -}}
{% endfor %}
{{- "<|im_start|>assistant\\n" if add_generation_prompt -}}"""

# Like Llama 3's: it writes the BOS itself and trims every turn.
TRIMMING = "{{ bos_token }}" + CHATML.replace("m.content", "m.content | trim")

WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
)


def chatml(*turns):
    """What CHATML makes of roles and texts in turn, with the replies in «guillemets»."""
    return "".join(
        f"{START}{role}\n" + (f"«{text}{END}»\n" if role == "assistant" else f"{text}{END}\n")
        for role, text in zip(turns[::2], turns[1::2], strict=True)
    )


def messages(*turns):
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return [{"role": role, "content": text} for role, text in pairs]


def tokenizer(bos=False, merges=(), **parts):
    """Bytes, three special tokens and any merges. With `bos`, it starts a text with id 256."""
    definition = byte_tokenizer() | parts
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in definition["added_tokens"]}
    vocabulary |= {a + b: 259 + n for n, (a, b) in enumerate(merges)}
    definition["model"]["merges"] = [list(pair) for pair in merges]
    if bos:
        definition["post_processor"] = ADDS_BOS
    return JsonTokenizer(json.dumps(definition), "The tokenizer")


def write_rows(path, *rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def examples_of(path, template=CHATML, vocabulary=None, seq_len=UNCUT):
    vocabulary = vocabulary or tokenizer()
    chat = Chat(vocabulary, {"default": template} if template else {})
    return read_examples([path], vocabulary, chat, seq_len)


def marked(path, template=CHATML, vocabulary=None, seq_len=UNCUT):
    """Each example's text, with what is trained in «guillemets»."""
    vocabulary = vocabulary or tokenizer()
    shown = []
    for ids, trained in examples_of(path, template, vocabulary, seq_len):
        tokens = enumerate(vocabulary.spell(ids))
        shown.append(
            "".join(f"«{t}»" if at in trained else t for at, t in tokens).replace("»«", "")
        )
    return shown
