import json
from datetime import datetime

import pytest

from gradgate import GradgateError
from gradgate.data.chat import sandbox
from gradgate.data.chat.chat import chat_for
from gradgate.data.rows.messages import Conversation
from gradgate.data.tokens import workers
from gradgate.formats.huggingface.tokenizer_config import chat_templates, with_templates
from gradgate.models import Source, read_source
from gradgate.tokenization.tokenizer import tokenizer_for
from tests.gradgate_.chats import WITH_TOOLS, messages, write_rows
from tests.gradgate_.models import CHATML, QWEN3, byte_tokenizer, write_model

HI = messages("user", "Hi")


def chat_of(files, template=None):
    model_files = {name: v if isinstance(v, str) else json.dumps(v) for name, v in files.items()}
    source = Source(QWEN3, {}, json.dumps(byte_tokenizer()), model_files=model_files)
    tokenizer = tokenizer_for(source, None)
    return chat_for(source, tokenizer, template), tokenizer


def prompt_of(files, template=None):
    chat, tokenizer = chat_of(files, template)
    return "".join(tokenizer.spell(chat.prompt(HI)))


def rendered(template):
    return prompt_of({"chat_template.jinja": template})


def test_templates_are_looked_for_in_the_order_of_transformers(tmp_path):
    named = [{"name": "rag", "template": "no"}, {"name": "default", "template": "list"}]
    files = {"processor_config.json": {"chat_template": "processor"}}
    assert prompt_of(files) == "processor"
    files["chat_template.json"] = {"chat_template": "json"}
    assert prompt_of(files) == "json"
    assert prompt_of(files | {"tokenizer_config.json": {"chat_template": named}}) == "list"
    files["tokenizer_config.json"] = {"chat_template": "config"}
    assert prompt_of(files) == "config"
    assert prompt_of(files | {"chat_template.jinja": "jinja\n"}) == "jinja"
    for name, text in {"mine.jinja": "mine", "mine.json": '{"chat_template": "mine"}'}.items():
        (tmp_path / name).write_text(text)
        assert prompt_of(files, tmp_path / name) == "mine"


def test_a_folders_template_may_be_its_processors(qwen3):
    (qwen3 / "tokenizer_config.json").unlink()
    (qwen3 / "processor_config.json").write_text(json.dumps({"chat_template": CHATML}))
    assert chat_templates(read_source(qwen3).model_files) == {"default": CHATML}


def test_a_model_without_a_template_says_so():
    assert not chat_of({})[0].is_own
    assert prompt_of({}) == "User: Hi\n\nAssistant:"
    assert chat_of({"chat_template.jinja": CHATML})[0].is_own


def test_a_row_with_tools_takes_the_template_for_them_and_its_own_variables():
    versions = {"default": CHATML, "tool_use": "{{ mood }}" + WITH_TOOLS}
    named = [{"name": name, "template": text} for name, text in versions.items()]
    chat, _ = chat_of({"tokenizer_config.json": {"chat_template": named}})
    turns = messages("user", "Hi", "assistant", "Ho")
    [rendering] = chat.render(Conversation(turns, [{"a": 1}], {"mood": "!"}))
    assert rendering.text.startswith('![{"a": 1}]')


def test_additional_templates_are_read_kept_by_a_run_and_exported(cli, train, qwen3, tmp_path):
    versions = {"default": CHATML, "tool_use": "T" + WITH_TOOLS, "rag.v2": "R"}
    (more := qwen3 / "additional_chat_templates").mkdir()
    (qwen3 / "chat_template.jinja").write_text(CHATML)
    for name in ("tool_use", "rag.v2"):
        (more / f"{name}.jinja").write_text(versions[name])
    for stray in ("notes.txt", "._tool_use.jinja"):
        (more / stray).write_bytes(b"\0\5\xff")
    row = {"question": "Hi", "answer": "Ho", "tools": [{"name": "f"}]}
    data = write_rows(tmp_path / "a.jsonl", row)
    assert 'T[{"name": "f"}]<|im_start|>user' in cli("data", data, "--model", qwen3).out

    assert train("--model", qwen3, "--data", data, "--seq-len", 64).status == 0
    assert cli("export", "--model", "run", "--out", "out").status == 0
    assert (
        train(
            "--model",
            qwen3,
            "--data",
            data,
            "--seq-len",
            64,
            *["--lora-rank", "2", "--out", "lora"],
        ).status
        == 0
    )
    for folder in (qwen3, "run", "out"):
        assert chat_templates(read_source(folder).model_files) == versions
    adapted = read_source(write_model(tmp_path / "bare"), adapter="lora/adapter")
    assert chat_templates(adapted.model_files) == versions


def test_given_templates_replace_all_of_the_models():
    model_files = with_templates({"config.json": "{}"}, {"default": "a", "tool_use": "b"})
    assert chat_templates(model_files) == {"default": "a", "tool_use": "b"}
    replaced = with_templates(model_files, {"default": "c", "../up": "d"})
    assert replaced == {"config.json": "{}", "chat_template.jinja": "c"}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "tokenizer_config.json is not valid JSON"),
        ({"chat_template": 3}, "neither text nor a list"),
        (
            {"chat_template": [{"name": "rag", "template": ""}]},
            "has the versions rag but no default",
        ),
        ({"chat_template": "\n{% if %}"}, "chat template, line 2: not a valid template"),
        ({"chat_template": "{{" + "(" * 5000}, "not a valid template"),
    ],
)
def test_a_broken_template_is_named(config, cause):
    with pytest.raises(GradgateError, match=cause):
        prompt_of({"tokenizer_config.json": config})


def test_the_model_names_its_special_and_stop_tokens():
    files = {
        "special_tokens_map.json": {"pad_token": {"content": "<|endoftext|>"}},
        "tokenizer_config.json": {"eos_token": "<|im_start|>", "bos_token": None},
        "config.json": {"text_config": {"eos_token_id": 6}},
        "generation_config.json": {"eos_token_id": [7, 8]},
        "chat_template.jinja": "{{ bos_token }}{{ pad_token }}{{ eos_token }}" + CHATML,
    }
    chat, tokenizer = chat_of(files)
    assert tokenizer.end_of_text == 257
    assert chat.stop_ids == {6, 7, 8, 257, 258}
    assert chat.prompt(HI)[:3] == [256, 257, 257]


def test_tokens_that_only_the_config_lists_are_added():
    listed = {
        "1000": {"content": "<stop>", "special": True},
        "258": {"content": "<|im_end|>", "special": True},
        "259": {"content": "<think>", "special": False},
    }
    _, tokenizer = chat_of({"tokenizer_config.json": {"added_tokens_decoder": listed}})
    assert tokenizer.encode("a<think><stop><|im_end|>").tolist() == [97, 259, 260, 258]
    assert "".join(tokenizer.decode([259, 260])) == "<think>"


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% for n in range(9) %}{% if n > 1 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% set ns = namespace(n=1) %}{% set ns.n = ns.n * 3 %}{{ dict(n=ns.n) }}", "{'n': 3}"),
        ("{% set a %}b{% endset %}{% set c | upper %}{{ a }}{% endset %}{{ c }}", "B"),
        ("  {% if tools is none %}\nno tools\n  {% endif %}\n", "no tools\n"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
    ],
)
def test_templates_have_what_transformers_gives_them(template, text):
    assert rendered(template) == text


DOUBLING = "{%% set ns = namespace(s='ab') %%}{%% for _ in range(64) %%}%s{%% endfor %%}"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.json }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ dict.update(messages[0], a=1) }}", "has no attribute"),
        ("{{ namespace(__html__=1) }}", "underscore"),
        ("{% set ns = namespace() %}{% set ns.__html__ = 1 %}", "underscore"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ '\\ud800' }}", "surrogates"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% for _ in 'abcdefghij' %}" * 12 + "{% endfor %}" * 12, "seconds"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "seconds"),
        ("{{ 9 ** (9 ** 9) }}", "too large a number"),
        ("{{ ([[0]] * 10**6) | sum(start=[]) }}", "seconds"),
        ("{{ 'a' * 10**7 }}", "writes more than 1,0"),
        ("{% for _ in range(99999) %}{{ 'a' * 99 }}{% endfor %}", "writes more than 1,0"),
    ],
)
def test_a_template_can_neither_escape_nor_run_away(monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "SECONDS", 0.5)
    with pytest.raises(GradgateError, match=cause):
        rendered(template)
    assert rendered("{{ 6 * 7 }}") == "42"


# Each would take 1 GB or so, and write only a number.
@pytest.mark.parametrize(
    "expression",
    [
        "'a' * 10**9",
        "'a'.ljust(10**9)",
        "'a' | center(10**9)",
        "'%1000000000s' % 'a'",
        "'%1000000000s' | format('a')",
        "'{:1000000000}'.format('a')",
        "('\\t' * 10**4).expandtabs(10**5)",
        "('a\\n' * 10**4) | indent(10**5)",
        "range(10**4) | join('a' * 10**5)",
        "('a' * 10**4).replace('a', 'a' * 10**5)",
        "(['a' * 10**5] * 10**4) | tojson",
        "[0] | batch(10**8, 0) | list",
    ],
)
def test_one_operation_cannot_exhaust_memory(expression):
    with pytest.raises(GradgateError, match="needs more than 512 MiB of memory"):
        rendered(f"{{{{ ({expression}) | length }}}}")


def test_nor_can_a_value_that_doubles():
    with pytest.raises(GradgateError, match="MiB of memory"):
        rendered(DOUBLING % "{% set ns.s = ns.s ~ ns.s %}")


def test_the_limits_leave_room_for_a_long_row():
    chat, _ = chat_of({"chat_template.jinja": CHATML})
    assert len(chat.prompt(messages("user", "a " * 2**20))) > 2**21


def test_the_limits_hold_in_workers_and_in_generate(cli, monkeypatch, qwen3, tmp_path):
    monkeypatch.setattr(workers, "ALONE", 0)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    greedy = "{{ ('%1000000000s' % 'a')[-1] if messages[0].content == 'Hi' }}"
    (qwen3 / "chat_template.jinja").write_text(greedy + CHATML)
    data = write_rows(tmp_path / "a.jsonl", {"question": "Hi", "answer": "Ho"})
    for command in (["data", data], ["generate", "--prompt", "Hi"]):
        done = cli(*command, "--model", qwen3)
        assert done.status and "needs more than 512 MiB of memory" in done.err
