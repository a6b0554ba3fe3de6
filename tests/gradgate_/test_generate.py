import io
import sys
from dataclasses import replace

import pytest

from gradgate.generation.prompts import encode_text
from gradgate.tokenization.tokenizer import ByteTokenizer
from tests.gradgate_.chats import tokenizer
from tests.gradgate_.models import CHATML, RWKVX, edit_json, random_weights, write_tokenizer
from tests.gradgate_.scripted import script, watch
from tests.gradgate_.torch_files import write_pth


@pytest.fixture
def generate(cli, pth):
    return lambda *flags: cli("generate", "--backend", "cpu", "--model", pth, "--tokens", 8, *flags)


@pytest.fixture
def chat(cli, qwen3, monkeypatch):
    """Makes a chat model say `reply` -> the command's result, and the prompts that it got."""
    begun = watch(monkeypatch, "begin")

    def run(reply, *flags):
        script(monkeypatch, *(reply if isinstance(reply, tuple) else [reply]))
        done = cli("generate", "--backend", "cpu", "--model", qwen3, *flags)
        texts = ("".join(tokenizer().spell(prompt)) for _, _, prompt, _ in begun)
        return done, [text.replace("|im_", "").replace("|", "") for text in texts]

    return run


@pytest.mark.parametrize("end", [258, 256])
def test_a_prompt_is_a_users_turn_and_any_end_marker_stops_the_reply(chat, qwen3, end):
    edit_json(qwen3 / "config.json", eos_token_id=[256])
    done, prompts = chat([*b"Hello", end, *b"unseen"], "--system", "S", "--prompt", "Hi")
    assert (done.out, done.err) == ("Hello\n", "")
    assert prompts == ["<start>system\nS<end>\n<start>user\nHi<end>\n<start>assistant\n"]


def test_thinking_is_switched_and_a_replys_tags_are_shown(chat, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ enable_thinking }}{# <|endoftext|> #}" + CHATML)
    asked = "--prompt", "Hi", "--chat-template", "t.jinja"
    for flags in (["--thinking"], ["--no-thinking"], []):
        done, prompts = chat([97, 256, 257, 98, 258], *asked, *flags)
        assert done.out == "a<|endoftext|>b\n"
    assert [prompt.partition("<")[0] for prompt in prompts] == ["True", "False", ""]
    assert "--thinking is for a chat" in chat(b"a", "--prompt", "Hi", "--raw", "--thinking")[0].err


def test_raw_continues_the_prompt(chat):
    done, prompts = chat([*b" there", 258], "--prompt", "Hi", "--raw")
    assert (done.out, prompts) == ("Hi there\n", ["Hi"])


def test_without_a_prompt_the_lines_of_stdin_are_turns(chat, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n\nb"))
    done, prompts = chat(([*b"x", 258], [*b"y", 258]))
    first = "<start>user\na<end>\n<start>assistant\n"
    assert prompts == [first, f"{first}x<end>\n<start>user\nb<end>\n<start>assistant\n"]
    assert (done.status, done.out, done.err) == (0, "x\ny\n", "")


def test_a_reply_that_does_not_end_is_pointed_out(chat, monkeypatch):
    monkeypatch.setattr("gradgate.generation.generator.REPLY_TOKENS", 3)
    done, _ = chat(b"abcd", "--prompt", "Hi")
    assert (done.out, done.err) == (
        "abc\n",
        "The reply was cut off after 3 tokens; see --tokens.\n",
    )


@pytest.mark.parametrize(
    ("end", "said", "shown"),
    [
        ("<END>\n", b"a<EN<<END>b", "a<EN<"),
        ("<END>\n", [*b"a<EN", 258], "a<EN"),
        ("\n", b"us\nuser: b", "us"),
    ],
)
def test_a_reply_stops_at_a_marker_that_is_no_special_token(chat, tmp_path, end, said, shown):
    (tmp_path / "t.jinja").write_text(
        f"{{% for m in messages %}}{{{{ m.role }}}}: {{{{ m.content }}}}{end}{{% endfor %}}"
        "{{ 'assistant:' if add_generation_prompt }}"
    )
    done, _ = chat(said, "--prompt", "Hi", "--chat-template", "t.jinja")
    assert (done.out, done.err) == (f"{shown}\n", "")


def test_plain_text_gets_one_start_token():
    prompts = ("", "a", "<|endoftext|>a")
    assert [encode_text(p, tokenizer(bos=True)) for p in prompts] == [[256], [256, 97], [256, 97]]


def test_a_seed_repeats_the_sample(generate):
    assert generate("--seed", 1).out == generate("--seed", 1).out != generate("--seed", 2).out


def test_characters_are_streamed_whole():
    pieces = ByteTokenizer().decode("é😀!日".encode()[:-1])
    assert list(filter(None, pieces)) == ["é", "😀", "!", "\ufffd"]


def test_the_text_stays_text_and_stops_at_its_end(generate, monkeypatch):
    script(monkeypatch, "\x1b[2J\r\x9b[/b]\t日\0unseen".encode())
    out = generate("--prompt", "[b]\a", "--tokens", 10**30).out
    assert out == "[b]\ufffd\ufffd[2J\ufffd\ufffd[/b]\t日\n"


def test_a_prompt_longer_than_the_window_is_pointed_out(generate):
    assert "only the last 4" in generate("--prompt", "hello", "--window", 4).err


def test_a_large_vocabulary_needs_its_tokenizer_named(generate, tmp_path):
    path = write_pth(tmp_path / "large.pth", random_weights(replace(RWKVX, vocab_size=5000)))
    assert "comes without a tokenizer" in generate("--model", path).err
    assert "has only 256 tokens" in generate("--model", path, "--tokenizer", "bytes").err
    words = write_tokenizer(tmp_path / "t.json", ["?", *map(str, range(4990))])
    assert generate("--model", path, "--tokenizer", words, "--prompt", "1").status == 0


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--temperature", -1, "--temperature must be a finite number of at least 0"),
        ("--top-p", 0, "--top-p must be a finite number above 0"),
        ("--top-p", "nan", "--top-p must be a finite number above 0"),
        ("--system", "Be brief.", "--system is for a chat"),
        ("--adapter", "nowhere", "The adapter nowhere does not exist"),
        ("hello", "there", "give the text as --prompt"),
        ("--tokens", 0, "--tokens must be a whole number of at least 1"),
        ("--prompt", "caf\udce9", "The prompt is not valid UTF-8"),
        ("--model", "no\x1b\nwhere", "no\ufffd where does not exist"),
    ],
)
def test_bad_input_is_one_line(generate, flag, value, cause):
    done = generate(flag, value)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err


def test_a_pth_sees_all_of_a_long_prompt(cli, pth):
    flags = "generate", "--model", pth, "--backend", "cpu", "--tokens", 2, "--temperature", 0
    done = cli(*flags, "--prompt", "ab" * 300)
    assert (done.status, done.err) == (0, "")
    assert done.out == cli(*flags, "--prompt", "ab" * 300, "--window", 1024).out
