"""`gradgate check`."""

import json
import runpy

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

def fragile(x, weight):
    import os, signal, time

    if x.shape[1] == 2:
        os.kill(os.getpid(), signal.SIGSEGV)
    y, backward = norm(x, weight)
    return y, (lambda dy: time.sleep(600)) if x.shape[1] == 3 else backward

def stuck(x, weight):
    while True:
        pass

def plain(x, weight):
    return x / numpy.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * weight
"""


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("needs a GPU")
    return cupy


@pytest.fixture(autouse=True)
def kernels(tmp_path):
    (tmp_path / "my_kernels.py").write_text(KERNELS)
    (tmp_path / "broken.py").write_text("import sys\nsys.exit(0)")
    (tmp_path / "fatal.py").write_text("import os\nos._exit(3)")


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
    done = cli("check", "rms_norm", "my_kernels:padded", *limits, "--sizes", "none")
    assert done.status == 0 and "not checked: real sizes" in done.out
    assert "B = 1 or 2; T ≥ 2; T ≤ 20; C a multiple of 32" in done.out


def test_a_crash_and_a_hang_fail_only_their_cases(cli, tmp_path):
    flags = "--at-most", "T=5", "--one-of", "C=64", "--timeout", 3, "--json", "report.json"
    done = cli("check", "rms_norm", "my_kernels:fragile", *flags)
    cases = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert done.status == 1 and len(cases) > 10
    assert {case["name"]: case["failures"] for case in cases if not case["passed"]} == {
        "B=3 T=2 C=64": ["forward: crashed (Segmentation fault)"],
        "B=2 T=3 C=64": ["backward: did not return within 3 s"],
    }


def test_a_kernel_that_always_hangs_is_given_up(cli):
    done = cli("check", "rms_norm", "my_kernels:stuck", "--timeout", 0.1)
    assert done.status == 1
    assert "FAILED 3 of 3" in done.out and "23 cases did not run" in done.out


def test_your_own_op_is_a_reference_and_its_inputs(cli, tmp_path):
    flags = "--input", "x=B T C", "--input", "weight=C", "--sizes", "B=2,T=999,C=32"
    flags += "--at-most", "C=70", "--html", "report.html"
    done = cli("check", "my_kernels.py:plain", "my_kernels.py:right", *flags)
    assert done.status == 0 and done.out.startswith("plain in numpy, float32"), done.out + done.err
    assert "B=2 T=999 C=32, real sizes" in (tmp_path / "report.html").read_text()
    done = cli("check", "my_kernels:plain", "my_kernels:padded", *flags)
    assert done.status == 1 and "Fails only where C is not a multiple of 32." in done.out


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
        ("fatal:right", "Loading the kernel crashed (exit status 3)"),
        ("my_kernels:right --timeout 0", "--timeout must be"),
        ("my_kernels:right --input x", "as 'x=B T C'"),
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
