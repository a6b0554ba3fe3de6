from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from gradgate import GradgateError
from gradgate.generation import Sampler, continuation
from gradgate.tokenizer import ByteTokenizer
from oracle.engine import OracleEngine
from oracle.spec.batch import Batch
from tests.gradgate_.models import RWKVX, random_weights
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
    tokens = continuation(engine, ByteTokenizer(), ids[:28], Sampler(0, 1), window=40, seed=0)
    assert list(islice(tokens, 16)) == ids[28:]
    assert shapes == {(1, 32), (1, 40)}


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
    out = generate("--prompt", "[b]\a", "--tokens", 99).out
    assert out == "[b]\ufffd\ufffd[2J\ufffd\ufffd[/b]\t日\n"


def test_a_prompt_longer_than_the_window_is_pointed_out(generate):
    assert "only the last 4" in generate("--prompt", "hello", "--window", 4).err


def test_a_large_vocabulary_needs_its_tokenizer_named(generate, tmp_path):
    path = write_pth(tmp_path / "large.pth", random_weights(replace(RWKVX, vocab_size=5000)))
    assert "a .pth stores no tokenizer" in generate("--model", path).err
    assert generate("--model", path, "--tokenizer", "bytes", "--seed", 0).status == 0


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--temperature", -1, "--temperature must be finite and at least 0"),
        ("--top-p", 0, "--top-p must be above 0"),
        ("--top-p", "nan", "--top-p must be above 0"),
        ("--tokens", 0, "'--tokens'"),
        ("--prompt", "caf\udce9", "The prompt is not valid UTF-8"),
        ("--model", "no\x1b\nwhere", "no\ufffd where does not exist"),
    ],
)
def test_bad_input_is_one_line(generate, flag, value, cause):
    done = generate(flag, value)
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
