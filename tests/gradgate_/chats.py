"""Small chat templates with the habits of the published ones, and a way to see what is trained."""

import json

from gradgate.data.chat.chat import Chat
from gradgate.data.tokens.examples import read_examples
from gradgate.tokenization.json_tokenizer import JsonTokenizer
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

# Like DeepSeek-R1's: its prompt opens the reasoning, of which it never writes any.
FORGETTING = """\
{% for m in messages %}
    {{- "<U>" ~ m.content if m.role == "user" -}}
    {{- "<A>" ~ m.content.split("</think>")[-1] | trim ~ eos_token if m.role == "assistant" -}}
{% endfor %}
{{- "<A><think>\\n" if add_generation_prompt -}}"""

# Like Mistral's: the tools and the system prompt go with the last question, ids have nine
# characters, and a reply follows a result without a header.
INST = """\
{% set last = messages | selectattr("role", "eq", "user") | list | last %}
{% for m in messages %}
    {% if m.role == "user" %}
        {{- "[TOOLS]" ~ tools[0].function.name if tools and m is sameas last -}}
        {% set system = loop.last and messages[0].role == "system" %}
        {{- "[INST]" ~ (messages[0].content ~ "\\n" if system) ~ m.content ~ "[/INST]" -}}
    {% elif m.tool_calls %}
        {{- "[CALLS]" -}}
        {% for c in m.tool_calls %}
            {{- raise_exception("") if c.id | length != 9 -}}
            {{- c.function.name ~ ":" ~ c.id ~ ";" -}}
        {% endfor %}
        {{- eos_token -}}
    {% elif m.role == "tool" %}
        {{- raise_exception("") if m.tool_call_id | length != 9 -}}
        {{- "[RESULT]" ~ m.content ~ ":" ~ m.tool_call_id ~ "[/RESULT]" -}}
    {% elif m.role == "assistant" %}
        {{- m.content ~ eos_token -}}
    {% endif %}
{% endfor %}"""

# Like Gemma 4's: results stand within the model's turn, and take the name of the call that has
# their id. Text beside a call comes after them. Reasoning has a switch and tags of its own.
CHANNELS = """\
{% set ns = namespace(asked=0, role="") %}
{% for m in messages if m.role == "user" %}{% set ns.asked = messages.index(m) %}{% endfor %}
{{- ("<on>" if enable_thinking) ~ (tools | tojson if tools) -}}
{% for m in messages %}
    {% if m.role == "user" %}
        {{- "<U>" ~ m.content ~ "<end>" -}}
    {% elif m.role == "assistant" %}
        {{- "<A>" if ns.role != "tool" -}}
        {% if m.reasoning_content and loop.index0 > ns.asked %}
            {{- "<|channel>thought\\n" ~ m.reasoning_content ~ "\\n<channel|>" -}}
        {% endif %}
        {% for c in m.tool_calls %}
            {{- "<call>" ~ c.function.name -}}
            {{- c.function.arguments | dictsort | map("join", "=") | join(",") -}}
        {% endfor %}
        {% for r in messages[loop.index:loop.index + m.tool_calls | length] if r.role == "tool" %}
            {% set c = m.tool_calls | selectattr("id", "eq", r.tool_call_id) | list | last %}
            {{- "<result>" ~ c.function.name ~ r.content ~ "</result>" -}}
        {% else %}
            {{- "<result>" if m.tool_calls -}}
        {% endfor %}
        {{- m.content.split("<channel|>")[-1] ~ ("" if m.tool_calls else "<end>") -}}
    {% endif %}
    {% set ns.role = m.role %}
{% endfor %}
{% if add_generation_prompt and ns.role != "tool" %}
    {{- "<A>" ~ ("" if enable_thinking else "<|channel>thought\\n<channel|>") -}}
{% endif %}"""
CHANNEL_TOKENS = [
    "<on>",
    "<U>",
    "<A>",
    "<end>",
    "<|channel>",
    "<channel|>",
    "<call>",
    "<result>",
    "</result>",
]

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


def with_tokens(plain, special):
    """`tokenizer()` with more added tokens, from id 259 on."""
    definition = byte_tokenizer()
    added = definition["added_tokens"]
    for content in (*plain, *special):
        added.append(added[0] | {"id": 256 + len(added), "content": content})
        added[-1]["special"] = content in special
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
