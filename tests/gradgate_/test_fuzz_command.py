"""`gradgate fuzz`, its saved cases, and `parity --replay`."""

import json
import shlex
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from gradgate.formats.native.trial import read_trial, write_trial
from gradgate.parity.fuzz.subjects import SUBJECTS
from gradgate.parity.planted.catalogue import BUGS
from gradgate.parity.planted.planting import planted
from tests.parity_.trials import drawn_whole, simplest

FUZZ = "fuzz", "--backend", "emulated", "--seed", 0
REPLAY = "parity", "--backend", "emulated", "--replay"
VERSION_1 = Path(__file__).with_name("trial-v1.h5")


def test_a_passing_run_exits_0_and_leaves_only_its_report(cli, tmp_path):
    done = cli(*FUZZ, "--subject", "window", "--cases", 4, "--json", "fuzz.json")
    report = json.loads((tmp_path / "fuzz.json").read_text())
    assert done.status == 0 and "Fuzzing passed: 4 cases" in done.out
    assert report["subjects"] == {"window": {"cases": 4, "excuses": [], "failure": None}}
    assert [path.name for path in tmp_path.iterdir()] == ["fuzz.json"]


def test_minutes_end_a_run(cli):
    assert cli(*FUZZ, "--subject", "window", "--minutes", 1e-9).status == 1  # with no case at all


def test_a_failure_is_saved_and_fails_again_until_the_bug_is_gone(cli, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, planted(BUGS["crop-overwritten"].edit, "emulated") as bad:
        patch.setattr("gradgate.gpu.runtimes.open_runtime", lambda name, guarded, gpu: bad)
        found = cli(*FUZZ, "--subject", "window", "--out", "it's here")
        command = shlex.split(found.out.partition("again with: gradgate")[2].splitlines()[0])
        again = cli(*command, "--html", "page.html")
    assert (found.status, again.status, cli(*command).status) == (1, 1, 0)
    assert "part [1, 1]" in found.out and "crop is the first op" in again.out
    assert "crop" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_saved_case_comes_back_whole(tmp_path, subject):
    trial = drawn_whole(subject, 1)
    write_trial(tmp_path / "case.h5", trial)
    assert read_trial(tmp_path / "case.h5").fingerprint == trial.fingerprint


def test_a_case_of_format_version_1_runs(cli):
    assert read_trial(VERSION_1).inputs["config"].family == "qwen2"
    assert cli(*REPLAY, VERSION_1).status == 0


def without(name):
    return lambda file: file["arrays"].pop(name)


def with_array(name, array):
    return lambda file: (without(name)(file), file["arrays"].create_dataset(name, data=array))


def with_attributes(**attributes):
    return lambda file: file.attrs.update(attributes)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (with_attributes(format="other"), "not a gradgate fuzzed case"),
        (with_attributes(format_version=2), "upgrade"),
        (with_attributes(subject="new-op"), "upgrade"),
        (with_attributes(precision="fp4"), "damaged"),
        (with_attributes(settings='{"accumulate": "yes"}'), "damaged"),
        (with_attributes(settings='{"accumulate": true, "processors": 0}'), "damaged"),
        (with_array("dy", np.array([b"text"])), "damaged"),
        (with_array("ids", np.array([7])), "ids must lie from 0 to 0"),
        (with_array("dy", np.ones((5, 12))), "could not run"),
        (without("table"), "could not run"),
        (lambda file: file.update(other=h5py.ExternalLink("a.h5", "/")), "not self-contained"),
    ],
)
def test_a_bad_case_is_one_sentence(cli, tmp_path, damage, words):
    write_trial(tmp_path / "case.h5", simplest("embedding"))
    with h5py.File(tmp_path / "case.h5", "r+") as file:
        damage(file)
    done = cli(*REPLAY, "case.h5")
    assert done.status == 2 and words in done.err, done.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*FUZZ, "--subject", "wkw"), "wkv"),
        ((*FUZZ, "--minutes", 0), "--minutes"),
        ((*FUZZ, "--minutes", "nan"), "--minutes"),
        ((*FUZZ, "--out", "verse.txt/failures"), "Cannot write"),
        ((*REPLAY, "missing.h5"), "Cannot read missing.h5"),
        ((*REPLAY, "verse.txt"), "damaged"),
        ((*REPLAY, VERSION_1, "--case", "nf4"), "does not take --case"),
        ((*REPLAY, VERSION_1, "--json", "a", "--html", "./a"), "two different files"),
        (("parity", "--planted", "--seed", 1), "does not take --seed"),
    ],
)
def test_bad_arguments_exit_2(cli, verse, arguments, words):
    done = cli(*arguments)
    assert done.status == 2 and words in done.err, done.err


def test_without_hypothesis_a_case_still_replays(cli, monkeypatch):
    for name in ("hypothesis", "hypothesis.configuration"):
        monkeypatch.setitem(sys.modules, name, None)
    assert "extra fuzz" in cli(*FUZZ).err
    assert cli(*REPLAY, VERSION_1).status == 0


def test_a_version_1_case_of_the_cache_replays_on_pages(cli):
    assert cli(*REPLAY, VERSION_1.with_name("trial-v1-cache.h5")).status == 0


def test_a_planted_bug_is_reported_as_json(cli, tmp_path):
    flags = "--backend", "emulated", "--case", "rope-gain", "--json", "bugs.json"
    assert cli("parity", "--planted", *flags).status == 0
    (bug,) = json.loads((tmp_path / "bugs.json").read_text())["bugs"]
    assert (bug["status"], bug["named"]) == ("caught", "rope_table")
