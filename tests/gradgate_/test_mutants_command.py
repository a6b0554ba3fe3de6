"""`gradgate parity --mutants`."""

import json

import pytest

from gradgate.parity.gate.cases import CASES


@pytest.mark.parametrize(("case", "status"), [("scale", 0), ("rope-far", 1)])
def test_it_fails_if_no_case_notices_a_mutant(cli, tmp_path, monkeypatch, case, status):
    cases = {name: x for name, x in CASES.items() if name.startswith(case)}
    monkeypatch.setattr("gradgate.parity.mutants.run.CASES", cases)
    assert cli("parity", "--mutants", 1, "--case", "scale.cu", "--json", "m.json").status == status
    (mutant,) = json.loads((tmp_path / "m.json").read_text())["mutants"]
    assert mutant["verdict"] == ("unexplained" if status else "caught")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--case", "nothing.cu"), "No mutant's name"),
        (("--backend", "cuda"), "does not take --backend cuda"),
        (("--planted",), "does not take --planted"),
        (("--mutants", 0), "--mutants"),
    ],
)
def test_bad_arguments_exit_2(cli, flags, words):
    done = cli("parity", "--mutants", 1, *flags)
    assert done.status == 2 and words in done.err, done.err
