"""gradgate as a stranger gets it: installed by pip in a new environment, far from the checkout.

These tests need a package index, so they have their own target. They install what is committed.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LINKED = ("gpu", "oracle", "parity")
# They need both of the emulator's headers.
SOME_CASES = ("rwkvx-sparse", "hopper-attention-grouped")
PIP = ("-m", "pip", "--quiet", "--disable-pip-version-check")


def run(*command, cwd, **variables):
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=own | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """From a clone, since setuptools would also pack what an earlier build has left behind."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, *PIP, "wheel", "--no-deps", f"git+{ROOT.as_uri()}", cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_holds_every_file_of_the_packages_under_one_name(wheel):
    names = run(
        "git", "ls-tree", "-r", "--name-only", "HEAD", "gradgate", *LINKED, cwd=ROOT
    ).split()
    committed = {f"gradgate/{name.removeprefix('gradgate/')}" for name in names}
    committed -= {f"gradgate/{link}" for link in LINKED}
    with zipfile.ZipFile(wheel) as archive:
        packed = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert sorted(packed) == sorted(committed)


@pytest.mark.parametrize(
    ("way", "version"),
    [("wheel", "3.11"), ("wheel", "3.12"), ("wheel", "3.14"), ("git", "3.11"), ("git", "3.12")],
)
def test_it_installs_passes_the_gate_and_trains(request, tmp_path, way, version):
    python = shutil.which(f"python{version}")
    assert python, f"python{version} is not on PATH"
    run(python, "-m", "venv", "--without-pip", "env", cwd=tmp_path, PYENV_VERSION=version)
    source = request.getfixturevalue("wheel") if way == "wheel" else f"git+{ROOT.as_uri()}"
    install = ("--python", "env/bin/python", "install", "--no-compile", source)
    if way == "wheel":  # so that nothing needs a compiler
        install += ("--only-binary", ":all:")
    run(sys.executable, *PIP, *install, cwd=tmp_path)
    (folder := tmp_path / "empty").mkdir()
    for name in LINKED:  # a user's own modules, which `python -m` finds first
        (folder / f"{name}.py").write_text("raise SystemExit('not gradgate')")

    def gradgate(*arguments):
        return run(tmp_path / "env/bin/gradgate", *arguments, cwd=folder)

    assert f"Python {version}." in gradgate("doctor", "--backend", "emulated")

    run(tmp_path / "env/bin/python", "-m", "gradgate", "plan", "--card=4090", cwd=folder)

    chosen = [f"--case={name}" for name in SOME_CASES]
    gradgate("parity", *chosen, "--json=gate.json", "--html=gate.html")
    report = json.loads((folder / "gate.json").read_text())
    assert (report["backend"], report["passed"]) == ("emulated", True)
    assert {case["name"] for case in report["cases"]} == set(SOME_CASES)

    code = "from gradgate.tokenization.world import *; print(WorldTokenizer().encode('User: What'))"
    assert run(tmp_path / "env/bin/python", "-c", code, cwd=folder) == "[24281    59 30031]\n"

    gradgate("train", "--steps=20", "--out=run")
    steps = (folder / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(step)["loss"] for step in steps]
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 1
    assert gradgate("generate", "--model=run", "--prompt=The", "--tokens=5").startswith("The")
