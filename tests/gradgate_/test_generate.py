import io
import sys
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.generation import Sampler, Writer
from gradgate.generation.context import Cached, Recomputed
from gradgate.generation.generator import encode_text
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.batch import Batch
from gradgate.tokenization.tokenizer import ByteTokenizer
from tests.gradgate_.chats import tokenizer
from tests.gradgate_.models import CHATML, QWEN3, RWKVX, edit_json, random_weights, write_tokenizer
from tests.gradgate_.torch_files import write_pth


@pytest.fixture
def generate(cli, pth):
    return lambda *flags: cli("generate", "--backend", "cpu", "--model", pth, "--tokens", 8, *flags)


def script(monkeypatch, raw):
    """Make the model say these bytes."""
    tokens = iter(raw)
    monkeypatch.setattr(Sampler, "draw", lambda *_: next(tokens))


def test_padded_windows_give_the_unpadded_tokens_in_few_shapes(monkeypatch):
    config = replace(RWKVX, chunk=4, top_k=1)
    engine = OracleEngine(config, random_weights(config), "strict")
    ids = list(range(1, 29))
    for _ in range(16):
        ids.append(int(engine.logits(Batch.of(256, [ids[-40:]]))[0, -1].argmax()))

    shapes, logits = set(), engine.logits
    monkeypatch.setattr(engine, "logits", lambda batch: shapes.add(batch.shape) or logits(batch))
    writer = Writer(Recomputed(engine, window=40), ByteTokenizer(), Sampler(0, 1), (), seed=0)
    assert list(islice(writer.tokens_after(ids[:28]), 16)) == ids[28:]
    assert shapes == {(1, 32), (1, 40)}


def test_the_cache_grows_then_slides_and_starts_again_when_the_past_changes(monkeypatch):
    monkeypatch.setattr("gradgate.generation.context._SMALLEST_CACHE", 4)
    engine = OracleEngine(QWEN3, random_weights(QWEN3), "strict")
    capacities, decoder = [], engine.decoder
    monkeypatch.setattr(engine, "decoder", lambda size: capacities.append(size) or decoder(size))
    cached = Cached(engine, window=12)
    calls = [(range(n), 0) for n in range(2, 13)] + [(range(n), 7) for n in (13, 14, 19)]
    for ids, first_seen in [*calls, (range(20), 14), (range(1, 30), 17), (range(3), 0)]:
        expected = engine.logits(Batch.of(264, [ids[first_seen:]]))[0, -1]
        np.testing.assert_allclose(cached.logits_after(list(ids)), expected, atol=1e-10)
    assert capacities == [4, 12, 12, 12, 12, 8]


@pytest.fixture
def chat(cli, qwen3, monkeypatch):
    """Makes a chat model say `reply` -> the command's result, and the prompts that it got."""
    prompts, tokens_after = [], Writer.tokens_after

    def logged(writer, prompt):
        prompts.append("".join(tokenizer().spell(prompt)).replace("|im_", "").replace("|", ""))
        return tokens_after(writer, prompt)

    def run(reply, *flags):
        script(monkeypatch, reply)
        return cli("generate", "--backend", "cpu", "--model", qwen3, *flags), prompts

    monkeypatch.setattr(Writer, "tokens_after", logged)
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
    done, prompts = chat([*b"x", 258, *b"y", 258])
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


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, [0.1, 0.6, 0.3]),
        (0.5, 1, [1 / 46, 36 / 46, 9 / 46]),
        (1, 0.8, [0, 2 / 3, 1 / 3]),
        (1, 0.01, [0, 1, 0]),
        (1e-320, 1, [0, 1, 0]),
    ],
)
def test_sampling_frequencies(rng, temperature, top_p, expected):
    sampler, logits = Sampler(temperature, top_p), np.log([0.1, 0.6, 0.3])
    counts = np.bincount([sampler.draw(logits, rng) for _ in range(2000)], minlength=3)
    assert counts / 2000 == pytest.approx(expected, abs=0.03)


def test_logits_that_are_not_finite_are_an_error(rng):
    with pytest.raises(GradgateError, match="not finite"):
        Sampler(0, 1).draw(np.array([1, np.nan]), rng)


def test_a_seed_repeats_the_sample(generate):
    assert generate("--seed", 1).out == generate("--seed", 1).out != generate("--seed", 2).out


def test_characters_are_streamed_whole():
    pieces = ByteTokenizer().decode("é😀!日".encode()[:-1])
    assert list(pieces) == ["é", "😀", "!", "\ufffd"]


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
