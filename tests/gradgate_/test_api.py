import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import gradgate
from gradgate import GradgateError
from tests.gradgate_.models import RWKV7, random_weights
from tests.gradgate_.torch_files import write_pth


def error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    ("case", "attention"),
    [("rwkv7", {}), ("rwkvx-dense", {}), ("rwkvx-sparse", {"chunk": 4, "top_k": 2})],
)
def test_real_pth_files_give_the_reference_results(vectors, case, attention):
    about = json.loads((vectors / case / "case.json").read_text())
    expected = load_file(vectors / case / "expected.safetensors")
    source = vectors / case / about["model"]
    model = gradgate.load(source, backend="cpu", precision="strict", **attention)
    result = model.loss_and_grads(expected["input_ids"], expected["targets"])

    assert result.loss == pytest.approx(about["loss"], rel=1e-9)
    assert error(model.logits(expected["input_ids"]), expected["logits"]) < about["tolerance"]
    assert {f"grad.{name}" for name in result.grads} == {k for k in expected if "grad." in k}
    for name, grad in result.grads.items():
        assert error(grad, expected[f"grad.{name}"]) < about["tolerance"], name
    assert model.weights().keys() - result.grads.keys() == set(about["no_gradient"])


def test_unused_tensors_are_returned_as_copies_but_get_no_gradient(tmp_path):
    weights = random_weights(RWKV7) | {"blocks.0.att.v0": np.ones((1, 1, 64), np.float32)}
    model = gradgate.load(write_pth(tmp_path / "a.pth", weights), backend="cpu")
    for tensor in model.weights().values():
        tensor[...] = 0
    np.testing.assert_equal(model.weights(), weights)
    assert weights.keys() - model.loss_and_grads([[1]], [[2]]).grads.keys() == {"blocks.0.att.v0"}


def test_positions_separate_documents_and_l2wrap_changes_only_gradients(pth):
    model = gradgate.load(pth, backend="cpu", precision="strict")
    alone = model.loss_and_grads([[5, 6]], [[6, 7]])
    packed = model.loss_and_grads([[9, 5, 6]], [[-100, 6, 7]], positions=[[0, 0, 1]])
    wrapped = model.loss_and_grads([[5, 6]], [[6, 7]], l2wrap=True)
    assert packed.loss == pytest.approx(alone.loss, rel=1e-12)
    assert wrapped.loss == alone.loss
    assert 0 < error(wrapped.grads["rwkv.head.weight"], alone.grads["rwkv.head.weight"]) < 1e-2


def test_a_token_out_of_range_is_named(pth):
    with pytest.raises(GradgateError, match=r"input_ids\[0, 1\] is 256"):
        gradgate.load(pth, backend="cpu").logits([[0, 256]])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"adapter": "lora"}, "The adapter lora does not exist"),
        ({"quantize": "int8"}, "quantize must be one of nf4, nf4-double, none, not 'int8'"),
        ({"backend": "tpu"}, "backend must be one of auto, cuda, emulated, cpu, not 'tpu'"),
        ({"precision": "half"}, "precision must be one of strict, fast"),
        ({"chunk": 0}, "chunk must be a whole number"),
        ({"source": "qwen3-4b"}, "qwen3-4b does not exist"),
    ],
)
def test_a_bad_argument_is_named(pth, arguments, cause):
    with pytest.raises(GradgateError, match=cause):
        gradgate.load(**{"source": pth, "backend": "cpu"} | arguments)


def test_folders_without_a_checkpoint_are_named(tmp_path):
    with pytest.raises(GradgateError, match="holds no checkpoint"):
        gradgate.load(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(GradgateError, match="lacks model_type"):
        gradgate.load(tmp_path)


def test_auto_takes_the_gpu_without_a_word(pth, fake_gpu, capsys):
    gradgate.load(pth)
    assert fake_gpu.log == [("engine", "cuda", "fast")]
    assert capsys.readouterr() == ("", "")


def test_only_auto_falls_back_and_it_says_why(pth, fake_gpu, capsys):
    fake_gpu.present = False
    assert gradgate.load(pth).logits([[1, 2]]).shape == (1, 2, 256)
    assert capsys.readouterr() == ("", "Using the cpu back end. No driver was found.\n")
    with pytest.raises(GradgateError, match="No driver"):
        gradgate.load(pth, backend="cuda")


def test_the_public_names():
    types = ["CheckReport", "Completion", "GradgateError", "LossAndGrads", "Model", "Run"]
    assert dir(gradgate) == [
        *types,
        "Stream",
        "TrainConfig",
        "Trainer",
        "__version__",
        "check",
        "load",
        "train",
    ]
    assert all(getattr(gradgate, name) for name in gradgate.__all__)


def test_help_imports_nothing_heavy(pytestconfig):
    script = (
        "import sys; from gradgate.cli import main; main(['train', '--help']);"
        "print(sorted({'numpy', 'h5py', 'tokenizers', 'cupy'} & sys.modules.keys()))"
    )
    command = [sys.executable, "-c", script]
    out = subprocess.check_output(command, text=True, cwd=pytestconfig.rootpath)
    assert "--accumulation-steps" in out
    assert out.endswith("\n[]\n")
