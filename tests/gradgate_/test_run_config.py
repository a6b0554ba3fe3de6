"""A run's flags from a TOML file, and saved with the run."""

import tomllib
from pathlib import Path

import pytest

from tests.gradgate_.models import VERSE
from tests.gradgate_.runs import metrics, outcome

CONFIG = """\
preset = "llama-tiny"
data = "verse.txt"
backend = "cpu"
epochs = 9
batch-size = 2
seq_len = 8
lr = 1
held_out_tokens = 9
deterministic = true
"""


def saved(folder="run"):
    return tomllib.loads(Path(folder, "run.toml").read_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_typed_flags_come_first_even_at_their_defaults_or_under_a_rivals_name(cli, encoding):
    Path("lab").mkdir()
    Path("lab/verse.txt").write_text(VERSE)
    Path("lab/a.toml").write_text(f"{CONFIG}keep = 9\nout = 'run'", encoding, newline="\r\n")
    typed = "--steps 2 --batch-size 3 --keep 3 --no-deterministic --eval-data lab/held.txt"
    Path("lab/held.txt").write_text(VERSE.upper())
    assert cli("train", "--config", "lab/a.toml", *typed.split()).status == 0
    assert [row["tokens"] for row in metrics("lab/run")] == [24, 24]
    config = saved("lab/run")
    assert [config[key] for key in ("steps", "keep", "deterministic", "lr")] == [2, 3, False, 1.0]
    assert config["data"] == [str(Path("lab/verse.txt").resolve())]
    assert config["eval_data"] == [str(Path("lab/held.txt").resolve())]
    assert not config.keys() & {"epochs", "held_out_tokens", "out"}


@pytest.mark.parametrize(
    "flags",
    [
        "--preset llama-tiny --tokenizer bytes --data *.txt --steps 2 --seq-len 8 --batch-size 1",
        "--model ../qwen3 --data chats.jsonl --quantize nf4 --columns prompt=Q,completion=A",
    ],
)
def test_the_saved_config_makes_the_same_run_from_another_folder(cli, qwen3, monkeypatch, flags):
    Path('[a] "é"').mkdir()
    monkeypatch.chdir('[a] "é"')
    Path("verse.txt").write_text(VERSE)
    Path("chats.jsonl").write_text('{"Q": "q", "A": "a"}\n')
    Path("bytes").touch()
    assert cli("train", "--backend", "cpu", "--out", "../run", *flags.split()).status == 0
    monkeypatch.chdir("..")
    assert cli("train", "--config", "run/run.toml", "--out", "again").err == ""
    assert (outcome("again"), saved("again")) == (outcome(), saved())
    assert saved().keys() >= {"steps", "lr", "warmup_steps", "seq_len", "seed"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Batch_Size = 2", "has the unknown key Batch_Size; did you mean batch_size?"),
        ("zzz = 2", "has the unknown key zzz; the keys are the flags of train."),
        ("config = 'a.toml'", "unknown key config"),
        ("[train]\nseed = 2", "has the table [train], but every key belongs at the top."),
        ("batch_size = 3", "sets batch_size twice."),
        ("seed = '2'", "seed in a.toml must be a whole number, not '2'."),
        ("seed = 2.0", "must be a whole number, not 2.0."),
        ("seed = true", "must be a whole number, not True."),
        ("seed = 2024-01-01", "must be a whole number, not datetime.date(2024, 1, 1)."),
        (
            "weight_decay = nan",
            "weight_decay in a.toml must be a finite number of at least 0, not nan.",
        ),
        ("recompute = 1", "must be true or false, not 1."),
        ("tokenizer = ['a']", "tokenizer in a.toml must be a string"),
        ("eval_data = ['a', 1]", "Each of eval_data in a.toml must be a path, not 1."),
        ("out = ''", "that names nothing"),
        ('out = "a\\u0000"', "that names nothing"),
        ("precision = 'bf16'", "must be one of strict, fast, fp8, not 'bf16'."),
        ("log_every = 0", "log_every in a.toml must be a whole number of at least 1, not 0."),
        ("steps = 2", "either --steps or --epochs"),
        ("seed: 2", "a.toml is not valid TOML: Expected '=' after a key"),
        pytest.param(f"seed = {'[' * 9999}", "a.toml is not valid TOML", id="deep"),
    ],
)
def test_a_bad_config_is_refused_by_name(cli, verse, line, cause):
    Path("a.toml").write_text(CONFIG + line)
    done = cli("train", "--config", "a.toml")
    assert (done.status, done.out, done.err.count("\n")) == (2, "", 1)
    assert cause in done.err
