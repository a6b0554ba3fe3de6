"""What comes with a GGUF file, and its small types. `make crosscheck` has Ollama run them."""

import os
from pathlib import Path

import pytest

from gradgate.export import destination
from tests.gradgate_.chats import TRIMMING
from tests.gradgate_.hub_folders import write_hub_model
from tests.gradgate_.models import CHATML, edit_json
from tests.gradgate_.tokenizer_files import ADDS_BOS

pytest.importorskip("gguf")


@pytest.fixture
def export(cli, qwen3):
    def run(*flags, template=None):
        if template:
            Path("own.jinja").write_text(template)
            flags += "--chat-template", "own.jinja"
        return cli("export", "--model", qwen3, "--out", "out/a.gguf", *flags)

    return run


def written():
    return sorted(path.name for path in Path("out").glob("*"))


def modelfile():
    return Path("out/a.gguf.Modelfile").read_text()


def test_it_names_the_file_the_turns_and_the_stop_tokens(export, qwen3):
    edit_json(qwen3 / "config.json", eos_token_id=[256, 258])
    done = export()
    assert (done.err, written()) == ("", ["a.gguf", "a.gguf.Modelfile", "a.gguf.README.md"])
    assert done.out.endswith("Ollama takes out/a.gguf.Modelfile.\n")
    assert modelfile().startswith('FROM "./a.gguf"\nTEMPLATE """{{- $role')
    assert r'{{ if $.System }}{{ "<|im_start|>system\n" }}{{ $.System }}' in modelfile()
    assert (
        modelfile()
        .partition("# Written by")[0]
        .endswith(
            r'{{- if eq $role "user" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}"""'
            '\nPARAMETER stop "<|im_end|>"\nPARAMETER stop "<|endoftext|>"\n'
        )
    )


def test_a_model_without_a_template_continues_the_prompt(export, qwen3):
    edit_json(qwen3 / "tokenizer_config.json", chat_template=None)
    (qwen3 / "chat_template.jinja").unlink(missing_ok=True)
    assert export().status == 0
    assert 'TEMPLATE """{{ .Prompt }}"""\n' in modelfile()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("m.content | upper", "does not write each turn once"),
        ("m.content | replace('<b>', '')", "depends on a turn's text"),
        ("loop.index ~ m.content", "depends on a turn's text or number"),
        ("strftime_now('%Y') | int ~ m.content", "computes a date"),
        ("strftime_now('%H') ~ m.content", "writes the time as %H"),
    ],
)
def test_a_template_that_ollama_cannot_follow_gets_no_modelfile(export, content, reason):
    done = export(template=CHATML.replace("m.content", content))
    assert (done.status, written()) == (0, ["a.gguf", "a.gguf.README.md"])
    assert "No Modelfile is written" in done.err
    assert reason in done.err


def test_the_bos_is_left_to_ollama_which_adds_it_in_any_case(export, qwen3):
    edit_json(qwen3 / "tokenizer.json", post_processor=ADDS_BOS)
    assert export(template=TRIMMING).err == ""
    assert "<|endoftext|>" not in modelfile().partition("PARAMETER")[0]
    assert "starts a prompt with '<|endoftext|>', which" in export("--out", "b.gguf").err


def test_what_ollama_will_do_otherwise_is_said(export, tmp_path):
    refusing = "{{ raise_exception('No') if messages[0].role == 'system' }}" + CHATML
    assert "takes no system prompt" in export(template=refusing).err
    assert modelfile().startswith("# The chat template takes no system prompt")
    gemma = write_hub_model(tmp_path / "gemma", "gemma4")
    assert "builds gemma4's prompts by itself" in export("--model", gemma, "--out", "b.gguf").err


@pytest.mark.parametrize("name", ["a.gguf.Modelfile", "a.gguf.README.md"])
def test_a_users_file_is_never_replaced(export, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert f"{name} already exists" in export().err
    assert (written(), Path("out", name).read_text()) == ([name], "mine")


def test_deleting_the_model_is_enough_to_export_again_unless_a_text_was_edited(export):
    export()
    [model] = Path("out").glob("*.gguf")
    model.unlink()
    assert export().status == 0
    model.unlink()
    card = Path(f"{model}.README.md")
    card.write_text(edited := card.read_text().replace("tags:", "license: mit\ntags:"))
    assert f"{card} already exists" in export().err
    assert card.read_text() == edited


def test_a_name_that_is_taken_meanwhile_leaves_none_of_the_files(export, monkeypatch):
    monkeypatch.setattr(destination, "_flush", lambda _: Path("out/a.gguf").write_text("mine"))
    assert (export().status, written()) == (2, ["a.gguf"])


@pytest.fixture
def llama_quantize(tmp_path, monkeypatch):
    """Puts a shell script of that name on PATH."""

    def install(script):
        (program := tmp_path / "llama-quantize").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


def test_a_small_type_is_made_from_a_dense_file_that_does_not_stay(export, llama_quantize):
    llama_quantize('{ head -c 4 "$1"; printf " $3"; } > "$2"')
    assert "GGUF in q4_k_m" in export("--dtype", "q4_k_m").out
    assert (Path("out/a.gguf").read_text(), len(written())) == ("GGUF q4_k_m", 3)


def test_if_llama_quantize_fails_nothing_is_left(export, llama_quantize):
    llama_quantize('echo half > "$2"; echo "No space left" >&2; exit 1')
    done = export("--dtype", "q4_k_m")
    assert (done.status, written()) == (2, [])
    assert done.err.endswith("llama-quantize failed with status 1: No space left\n")


def test_without_llama_quantize_no_model_is_read(export, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "conda install" in export("--dtype", "q4_k_m", "--model", "missing.pth").err
    assert "q4_k_m is for gguf, not for hf" in export("--dtype", "q4_k_m", "--out", "hf").err
