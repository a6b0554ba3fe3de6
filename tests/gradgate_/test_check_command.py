"""`gradgate check`."""

import json
import runpy
import sys

import pytest

import gradgate
from tests.gradgate_.numpy_kernels import cross_entropy

KERNELS = """
import numpy
from tests.gradgate_.numpy_kernels import norm

def right(x, weight):
    return norm(x, weight)

def padded(x, weight):
    return norm(x, weight, bug="padded")

def __getattr__(name):
    raise ImportError("no such library") if name == "lazy" else AttributeError(name)

def rude(x, weight):
    raise ValueError("<script>\\x1b[31m")
"""


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    return cupy


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("import sys\nsys.exit(0)")
    yield
    for name in ("my_kernels", "checked_my_kernels", "broken"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("kernel", ["my_kernels:right", "./my_kernels.py:right"])
def test_a_right_kernel_exits_0(cli, kernel):
    done = cli("check", "rms_norm", kernel, "--dtype", "bfloat16")
    assert done.status == 0
    assert done.out.startswith("rms_norm in numpy, bfloat16, on the CPU: passed all")


def test_a_wrong_kernel_exits_1_and_leaves_its_reports(cli, tmp_path):
    files = "--json", "out/report.json", "--html", "out/report.html"
    done = cli("check", "rms_norm", "my_kernels:padded", "--seed", 3, *files)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert done.status == 1
    assert "Fails only where C is not a multiple of 32." in done.out
    assert (report["passed"], report["seed"], report["dtype"]) == (False, 3, "float32")
    assert report["cases"][1]["errors"]["y"] > report["cases"][1]["bounds"]["y"]
    assert "B=3 T=2 C=7" in (tmp_path / "out/report.html").read_text()


def test_limits_are_flags(cli):
    limits = "--multiple-of", "C=32", "--at-most", "T=20", "--at-least", "T=2", "--one-of", "B=1,2"
    done = cli("check", "rms_norm", "my_kernels:padded", *limits)
    assert done.status == 0
    assert "B = 1 or 2; T ≥ 2; T ≤ 20; C a multiple of 32" in done.out


def test_a_kernels_message_stays_text(cli, tmp_path):
    done = cli("check", "rms_norm", "my_kernels:rude", "--html", "report.html")
    assert done.status == 1
    assert "raised ValueError at my_kernels.py:15: <script>" in done.out
    assert "\x1b" not in done.out
    assert "&lt;script&gt;" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("my_kernels", "as module:function"),
        ("absent:right", "No module named 'absent'"),
        ("absent.py:right", "There is no file absent.py"),
        ("broken:right", "raised SystemExit at broken.py:2"),
        ("my_kernels:absent", "has no function 'absent'"),
        ("my_kernels:numpy", "must be a function"),
        ("my_kernels:right --multiple-of 16", "as T=16"),
        ("my_kernels:right --at-most T=1 --at-most T=2", "names T twice"),
        ("my_kernels:right --grouped", "no option grouped"),
        ("my_kernels:lazy", "ImportError"),
        ("my_kernels:right --json my_kernels.py/report.json", "my_kernels.py"),
    ],
)
def test_what_cannot_run_exits_2_with_one_line(cli, arguments, message):
    done = cli("check", "rms_norm", *arguments.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err and done.err.count("\n") == 1


def test_the_raw_kernel_example_passes(cupy, cli, pytestconfig):
    path = pytestconfig.rootpath / "examples/cupy_rms_norm.py"
    done = cli("check", "rms_norm", f"{path}:rms_norm")
    assert done.status == 0, done.out + done.err
    with pytest.raises(SystemExit) as exited:
        runpy.run_path(str(path), run_name="__main__")
    assert not exited.value.code


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_cupy_takes_every_dtype(cupy, dtype):
    def fn(logits, targets):
        loss, backward = cross_entropy(logits.get(), targets.get())
        return cupy.asarray(loss), lambda dloss: cupy.asarray(backward(dloss.get()))

    report = gradgate.check("cross_entropy", fn, "cupy", dtype=dtype, device="cuda:0")
    assert report.passed, str(report)
