import sys
from functools import cache
from types import SimpleNamespace

import huggingface_hub
import pytest
import typer.main

from gradgate.cli import main
from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError
from tests.gradgate_.models import RWKVX, SMOLLM2, VERSE, random_weights, write_model
from tests.gradgate_.torch_files import write_pth

# Typer builds every command anew for each call, which takes as long as many a test.
command_of = cache(typer.main.get_command)


@pytest.fixture(autouse=True)
def only_one_download(monkeypatch):
    """A mistyped path can look like a name on the Hub, and must not be sent there."""
    ask = huggingface_hub.model_info

    def model_info(name, **options):
        if name != SMOLLM2:
            raise ConnectionError("Tests do not use the network")
        return ask(name, **options)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Drawing takes longer than most runs here. test_curve.py does without this."""
    monkeypatch.setattr("gradgate.training.saving.curve.draw", lambda folder: None)


@pytest.fixture
def pth(tmp_path):
    return write_pth(tmp_path / "model.pth", random_weights(RWKVX))


@pytest.fixture
def qwen3(tmp_path):
    """A tiny Hugging Face folder."""
    return write_model(tmp_path / "qwen3")


@pytest.fixture
def verse(tmp_path):
    (tmp_path / "verse.txt").write_text(VERSE)
    return tmp_path / "verse.txt"


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs a command in `tmp_path`, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # so that train's default is undone after
    monkeypatch.setattr(typer.main, "get_command", command_of)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def train(cli, verse):
    """A very short run into `run`. Later flags override these."""
    sizes = ("--steps", 2, "--batch-size", 2, "--seq-len", 16)
    base = ("train", "--backend", "cpu", "--out", "run", *sizes)
    return lambda *flags: cli(*base, *(() if "--data" in flags else ("--data", verse)), *flags)


@pytest.fixture
def fake_gpu(monkeypatch):
    """Stands the oracle in for the kernels, and logs what is asked of `gpu` and `parity`."""
    fake = SimpleNamespace(present=True, passes=True, log=[], recomputes=[], tunes=[])

    def open_runtime(name, guarded=False, gpu=None):
        if not fake.present:
            raise BackendUnavailableError("No driver was found.")
        return SimpleNamespace(
            name=name, device="a test card", allocated_bytes=0, peak_bytes=0, sharers=1
        )

    def plan_memory(runtime, config, precision, shapes, recompute, group, optimizer):
        return SimpleNamespace(recompute=3 if recompute else 1, scratch=0, total=0)

    def engine(runtime, config, weights, precision, optimizer, group, recompute=0, scratch_bytes=0):
        fake.log.append(("engine", runtime.name, precision))
        fake.recomputes.append(recompute)
        fake.tunes.append(runtime.tunes)
        return OracleEngine(config, weights, precision, optimizer=optimizer)

    def gate(runtime, config, precision, shape, accumulation_steps, say, recompute, **_):
        fake.log.append(("gate", shape, accumulation_steps))
        fake.recomputes.append(recompute)
        if not fake.passes:
            raise GradgateError("The gate failed.")

    modules = {
        "gradgate.gpu.runtimes": SimpleNamespace(open_runtime=open_runtime),
        "gradgate.gpu.budget": SimpleNamespace(plan_memory=plan_memory),
        "gradgate.gpu.engine": SimpleNamespace(KernelEngine=engine),
        "gradgate.parity.gate.preflight": SimpleNamespace(gate_before_training=gate),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return fake
