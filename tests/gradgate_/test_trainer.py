"""Training from Python: options, the Trainer, callbacks and rows in memory."""

import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

import gradgate
from gradgate import GradgateError, TrainConfig, Trainer
from gradgate.backends import Backend
from gradgate.formats.native.run_folder import checkpoints_in
from gradgate.options.wording import in_keywords
from tests.gradgate_.chats import write_rows
from tests.gradgate_.runs import metrics, outcome

SIZES = {"backend": "cpu", "steps": 5, "batch_size": 2}
TEXT = {**SIZES, "preset": "llama-tiny", "data": "verse.txt", "seq_len": 16, "out": "run"}
LORA = {**SIZES, "model": "qwen3", "lora_rank": 2, "out": "run"}
SUMS = [{"question": f"{n} + 1?", "answer": f"{n + 1} é"} for n in range(8)]


@pytest.fixture(autouse=True)
def files(cli, verse, qwen3):
    write_rows(Path("sums.jsonl"), *SUMS)


def flags(options):
    return [word for name, x in options.items() for word in (f"--{name.replace('_', '-')}", x)]


def saved_steps(folder="run"):
    return [int(path.stem[5:]) for path in checkpoints_in(Path(folder))]


@pytest.mark.parametrize("options", [TEXT, LORA | {"data": "sums.jsonl"}])
def test_the_function_and_the_command_give_the_same_bits(cli, options):
    assert cli("train", *flags(options | {"out": "typed"})).status == 0
    seen = []
    run = gradgate.train(**options, callbacks=[seen.append])
    assert outcome() == outcome("typed")
    assert Path("run/run.toml").read_text() == Path("typed/run.toml").read_text()
    assert seen == run.metrics == metrics()
    assert run.folder == Path("run").absolute()
    assert run.model is run.model
    np.testing.assert_equal(run.model.weights(), gradgate.load("typed", backend="cpu").weights())


def test_leaving_early_saves_and_the_run_can_be_resumed():
    gradgate.train(**TEXT | {"out": "whole"})
    with Trainer(config := TrainConfig(**TEXT)) as trainer:
        assert [next(trainer)["step"], next(trainer)["step"]] == [1, 2]
    assert (saved_steps(), len(trainer.run.metrics)) == ([2], 2)
    with Trainer(replace(config, resume=True)) as trainer:
        assert [row["step"] for row in trainer] == [3, 4, 5]
    assert outcome() == outcome("whole")
    assert len(gradgate.train(resume=True, out="run", callbacks=[pytest.fail]).metrics) == 5


def test_a_save_that_fails_on_leaving_is_an_error(monkeypatch):
    def fail(*_):
        raise GradgateError("The disk is full.")

    monkeypatch.setattr("gradgate.training.saving.saves.write_checkpoint", fail)
    with pytest.raises(GradgateError, match="disk is full"), Trainer(TrainConfig(**TEXT)) as steps:
        next(steps)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_a_callback_that_raises_loses_no_step(error):
    def callback(row):
        if row["step"] == 3:
            raise error

    with pytest.raises(error):
        gradgate.train(**TEXT, callbacks=[callback])
    assert (saved_steps(), len(metrics())) == ([3], 3)


@pytest.mark.parametrize("times", [1, 2])
def test_ctrl_c_saves_raises_and_restores_the_handlers(times):
    def interrupt(row):
        for _ in range(times * (row["step"] == 2)):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.15)

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    try:
        before = list(map(signal.getsignal, numbers))
        with pytest.raises(KeyboardInterrupt):
            gradgate.train(**TEXT, callbacks=[interrupt])
        assert (saved_steps(), list(map(signal.getsignal, numbers))) == ([2], before)
    finally:
        signal.signal(signal.SIGINT, outer)


def test_it_trains_off_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert len(pool.submit(gradgate.train, **TEXT).result().metrics) == 5


def test_leaving_frees_the_device_although_the_error_is_kept(monkeypatch):
    runtimes, load = [], Backend.engine

    def logged(backend, *arguments):
        runtimes.append(backend.runtime)
        return load(backend, *arguments)

    monkeypatch.setattr(Backend, "engine", logged)
    config = TrainConfig(**TEXT | {"backend": "emulated", "batch_size": 1, "held_out_tokens": 0})
    gc.disable()
    try:
        with pytest.raises(ZeroDivisionError) as kept, Trainer(config, [lambda _: 1 / 0]) as steps:
            during = runtimes[0].allocated_bytes
            next(steps)
        assert (during > 0, runtimes[0].allocated_bytes, bool(kept.tb)) == (True, 0, True)
    finally:
        gc.enable()


def test_two_trainers_of_one_process_cannot_share_a_folder():
    with Trainer(TrainConfig(**TEXT)) as trainer:
        next(trainer)
        with pytest.raises(GradgateError, match=r"Another Trainer is training in .*run"):
            gradgate.train(resume=True, out="run")
        assert len(list(trainer)) == 4


def test_misuse_is_named():
    with pytest.raises(GradgateError, match="Enter a Trainer first"):
        next(Trainer(TrainConfig(**TEXT)))
    with pytest.raises(GradgateError, match="must be a TrainConfig, not dict"):
        Trainer(TEXT)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batchsize": 2}, "There is no option batchsize; did you mean batch_size?"),
        ({"zzz": 2}, "the options are config, out, resume,"),
        ({"steps": "3"}, "steps must be a whole number, not '3'."),
        ({"steps": 1e3}, "steps must be a whole number, not 1000.0."),
        ({"steps": True}, "steps must be a whole number, not True."),
        ({"seed": 2**63}, "seed must be a whole number of at most"),
        ({"lr": float("inf")}, "lr must be a finite number"),
        ({"recompute": "yes"}, "recompute must be true or false"),
        ({"backend": "tpu"}, "backend must be one of auto, cuda, emulated, cpu, not 'tpu'."),
        ({"out": ["a"]}, "out must be a path, not ['a']."),
        ({"out": ""}, "out must be a path, not ''."),
        ({"epochs": 1}, "Give either steps= or epochs=, not both."),
        ({"gpus": 2}, "run gradgate train --gpus 2, or start this program with mpirun -n 2."),
        ({"callbacks": [3]}, "callbacks must be a list of functions, not [3]."),
        ({"data": 3}, "data must be a path, a list of paths or an iterable of rows, not int."),
        ({"data": {"train": SUMS}}, "not dict; give one of its splits"),
        ({"model": 3}, "model must be a path or a name, not 3."),
        ({"out": None, "resume": True}, "resume=True needs out=, the folder"),
        ({"data": []}, "data is empty."),
        ({"data": ["verse.txt", "my corpsu"]}, "Cannot read my corpsu"),
        ({"data": ["my vrese.txt"]}, "Cannot read my vrese.txt"),
        ({"data": [Path("verse.txt"), 3]}, "Each of data must be a path, not 3."),
        ({"data": [[1, 2]]}, "data, row 1: a row must be a dict or a string, not list."),
        ({"data": [SUMS[0], None]}, "data, row 2: the row is not an object"),
        ({"data": [SUMS[0], {"text": b"a"}]}, "data, row 2: it holds a value of type bytes"),
        ({"data": [*SUMS, {"question": "?"}]}, "data, row 9: the row has the keys"),
        ({"eval_data": [SUMS[0], {"answer": "?"}]}, "eval_data, row 2: the row has the keys"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(options, cause):
    with pytest.raises(GradgateError) as error:
        gradgate.train(**TEXT | options)
    assert cause in str(error.value)
    assert not Path("run").exists()


def test_a_config_is_a_frozen_value_that_takes_paths_and_numpys_scalars():
    config = TrainConfig(data=Path().glob("*.txt"), model=Path("qwen3"), steps=np.int64(2), lr=1)
    same = TrainConfig(data="verse.txt", model="qwen3", steps=2, lr=1.0, keep=None)
    assert config == same == pickle.loads(pickle.dumps(config)) == replace(config)
    assert (config.data, type(config.steps), config.keep) == ((Path("verse.txt"),), int, 3)
    with pytest.raises(FrozenInstanceError):
        config.steps = 3
    with pytest.raises(GradgateError, match="at least 1"):
        replace(config, steps=0)


def test_keywords_come_before_a_file_which_comes_before_the_defaults():
    Path("a.toml").write_text("backend = 'cpu'\nepochs = 9\nseq_len = 8\nbatch_size = 3")
    config = replace(TrainConfig(config="a.toml", data="verse.txt", out="run"), steps=1)
    with Trainer(config) as trainer:
        assert [row["tokens"] for row in trainer] == [24]
    assert 'backend = "cpu"' in Path("run/run.toml").read_text()


class Dataset:
    """Like the one of `datasets`: no list, but it can be iterated again and again."""

    def __iter__(self):
        return ({**row, "id": np.int64(n)} for n, row in enumerate(SUMS))


@pytest.mark.parametrize("rows", [list, iter, lambda _: Dataset()])
def test_rows_give_the_bits_of_their_file_and_resume_without_it(cli, rows):
    held = [{"question": "9 + 1?", "answer": "10"}]
    write_rows(Path("held.jsonl"), *held)
    gradgate.train(**LORA | {"out": "filed"}, data="sums.jsonl", eval_data="held.jsonl")
    with Trainer(TrainConfig(**LORA | {"out": "a"}, data=rows(SUMS), eval_data=held)) as trainer:
        next(trainer)
    Path("a").rename("run")
    assert cli("train", "--resume", "--out", "run").status == 0
    assert outcome() == outcome("filed")


def test_a_resume_holds_rows_to_those_that_the_run_began_with():
    with Trainer(TrainConfig(**LORA, data=SUMS)) as trainer:
        next(trainer)
    with pytest.raises(GradgateError, match="trained on other tokens"):
        gradgate.train(**LORA, data=SUMS[1:], resume=True)
    assert len(gradgate.train(**LORA, data=SUMS, resume=True).metrics) == 5
    (kept,) = Path("run").glob("data-*.jsonl")
    assert list(map(json.loads, kept.read_text().splitlines())) == SUMS


def test_strings_are_documents(verse):
    texts = [f"{line} {n}" for n, line in enumerate(verse.read_text().splitlines())]
    write_rows(Path("texts.jsonl"), *({"text": text} for text in texts))
    gradgate.train(**TEXT | {"data": "texts.jsonl", "out": "filed"})
    gradgate.train(**TEXT | {"data": texts})
    assert outcome() == outcome("filed")


def test_warnings_name_the_row_too():
    with pytest.warns(
        UserWarning, match=r"Skipped 1 bad row:\n  data, row 2: the row has the keys"
    ):
        gradgate.train(**LORA, data=[SUMS[0], {"answer": "?"}], skip_bad_rows=True)


def test_the_list_of_skipped_rows_names_the_rows():
    with pytest.warns(UserWarning, match="All are listed in") as caught:
        gradgate.train(**LORA, data=SUMS + [{"answer": "?"}] * 12, skip_bad_rows=True)
    listed = Path(str(caught[0].message).rpartition("listed in ")[2]).read_text().splitlines()
    assert [line.partition(":")[0] for line in listed] == [f"data, row {n}" for n in range(9, 21)]


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("add --resume, or another --out.", "add resume=True, or another out=."),
        ("--seq-len 2 cuts it; --no-pack helps", "seq_len=2 cuts it; pack=False helps"),
        ("--train-only state needs --model here", 'train_only="state" needs model= here'),
        ("a lower --lr 0.5 (--steps --epochs)", "a lower lr=0.5 (steps= epochs=)"),
        ("run gradgate train --gpus 2", None),
        ("Cannot read a--out, x/--out, --out/x, --out.txt or --other", None),
    ],
)
def test_errors_and_warnings_spell_flags_as_keywords(flags, keywords):
    with pytest.warns(UserWarning, match=".") as caught, in_keywords(TrainConfig):
        warnings.warn(flags, stacklevel=1)
    with pytest.raises(GradgateError) as error, in_keywords(TrainConfig):
        raise GradgateError(flags)
    assert str(caught[0].message) == str(error.value) == (keywords or flags)


def test_a_models_errors_spell_its_own_keywords():
    model = gradgate.load("qwen3", backend="cpu")
    with pytest.raises(GradgateError, match="seq_len=2 cuts off every reply in data"):
        model.evaluate(SUMS, seq_len=2)
    with pytest.raises(GradgateError, match="give chat=True"):
        model.generate(["a"], system="b", chat=False)
    with pytest.raises(GradgateError, match="choose another path="):
        model.export("sums.jsonl", "hf")


def test_a_prompt_may_be_a_tensor():
    model, tensor = gradgate.load("qwen3", backend="cpu"), SimpleNamespace(tolist=lambda: [1, 2])
    assert model.generate([tensor], 2, 0) == model.generate([[1, 2]], 2, 0)


def test_lists_dicts_and_the_home_folder_are_taken_as_python_spells_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    given = TrainConfig(lora_targets=["q", "v"], columns={"text": "a"}, out="~/r", model="~/m")
    assert given == TrainConfig(
        lora_targets="q,v", columns="text=a", out="/home/me/r", model="/home/me/m"
    )


def test_a_run_goes_on_after_the_program_changes_its_folder(monkeypatch):
    start = Path.cwd()
    gradgate.train(**LORA, data=SUMS, callbacks=[lambda _: monkeypatch.chdir(start / "qwen3")])
    assert saved_steps(start / "run") == [5]


def test_a_runs_model_follows_its_saves():
    with Trainer(TrainConfig(**TEXT, save_every=1), callbacks=None) as trainer:
        assert trainer.run.metrics == []
        losses = [trainer.run.model.evaluate("verse.txt", limit=1)["loss"] for _ in trainer]
    assert len(set(losses)) == 5


def test_a_moved_folder_is_not_taken_for_a_run_without_steps():
    run = gradgate.train(**TEXT)
    Path("run").rename("moved")
    with pytest.raises(GradgateError, match="has been moved or deleted"):
        _ = run.metrics


def test_the_rest_of_an_iterator_is_not_taken_for_all_of_it():
    config = TrainConfig(**LORA, data=iter([SUMS[0], {"text": b""}, *SUMS]))
    for cause in ("row 2: it holds", "data is an iterator that has been read"):
        with pytest.raises(GradgateError, match=cause), Trainer(config):
            pass


def test_a_notebook_gets_one_output_that_is_updated(monkeypatch, capsys):
    shown = []

    def display(content, raw, display_id):
        shown.append(content)
        return SimpleNamespace(update=lambda content, raw: shown.append(content))

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr("gradgate.progress.Console", lambda: Console(force_jupyter=True))
    run = gradgate.train(**TEXT)
    assert shown[0]["text/plain"].startswith("0/5")
    assert shown[-1]["text/plain"].startswith(f"5/5  loss {run.metrics[-1]['loss']:.4f}")
    assert "tokens/s" not in capsys.readouterr().out


def test_the_library_imports_no_typer(pytestconfig):
    script = (
        "import sys, gradgate; [getattr(gradgate, name) for name in gradgate.__all__];"
        "print(sorted({'typer', 'click', 'gradgate.cli'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath) == "[]\n"


@pytest.mark.slow
def test_under_mpirun_it_trains_as_the_command_does():
    pytest.importorskip("mpi4py")
    from tests.ranks.jobs import train

    script = f"""
import gradgate
with gradgate.Trainer(gradgate.TrainConfig(**{LORA}, data={SUMS})) as trainer:
    assert (next(trainer, None) is None) == (RANK > 0)
run = gradgate.train(resume=True, out="run")
assert run is None if RANK else len(run.metrics) == 5
"""
    typed = " ".join(map(str, flags(LORA | {"data": "sums.jsonl", "out": "typed"})))
    train(2, typed, patch=script)
    assert outcome() == outcome("typed")
