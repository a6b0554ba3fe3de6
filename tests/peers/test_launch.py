"""How the peers' processes are started, take turns and are cleared away."""

import json
from pathlib import Path

import pytest

from gradgate.parity.bench import launch_peer
from gradgate.parity.bench.peer_table import PEERS, Peer
from gradgate.parity.peers import __main__ as command

STAND_IN = """
import json, sys, time
from pathlib import Path

spec = json.loads(sys.argv[1])
events, name = Path(spec["events"]), spec["name"]
def note(event):
    with events.open("a") as file:
        print(event, name, file=file)

Path("cache").mkdir()
print("A banner")
if name == "crash":
    sys.exit("No driver.")
time.sleep({"slow": 0.3, "hung": 60}.get(name, 0))
note("ready")
print(json.dumps({"ready": True}), flush=True)
sys.stdin.read()
note("timed")
crowded = name == "large" and not spec["alone"]
print(json.dumps(spec["out_of_memory"] if crowded else {"ms": 1, "folder": str(Path.cwd())}))
print("A farewell")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Return a function that gives the answers, and what the processes did in what order."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.setitem(PEERS, "stand-in", Peer("A stand-in", "stand_in", "stand_in"))
    events = tmp_path / "events"
    events.touch()

    def run(*names):
        common = {"events": str(events), "out_of_memory": launch_peer.OUT_OF_MEMORY}
        specs = {("stand-in", name): common | {"name": name} for name in names}
        answers = {name: answer for (_, name), answer in launch_peer.run_peers(specs)}
        return answers, events.read_text().splitlines()

    return run


def test_none_is_timed_until_all_are_ready_and_none_leaves_files(run):
    answers, events = run("quick", "crash", "slow")
    assert events[2:] == ["timed quick", "timed slow"]
    assert answers.pop("crash") == {"error": "It ended with status 1: No driver."}
    assert [Path(answer["folder"]).exists() for answer in answers.values()] == [False, False]
    assert not Path("cache").exists()


def test_what_does_not_fit_beside_the_others_runs_again_alone(run):
    answers, events = run("large", "quick")
    assert events[2:] == ["timed large", "timed quick", "ready large", "timed large"]
    assert answers["large"]["ms"] == 1


def test_only_so_many_run_at_once(run, monkeypatch):
    monkeypatch.setattr(launch_peer, "AT_ONCE", 2)
    _, events = run("first", "second", "third")
    assert events[2:] == ["timed first", "timed second", "ready third", "timed third"]


def test_a_hung_peer_is_given_up(run, monkeypatch):
    monkeypatch.setattr(launch_peer, "TIMEOUT_S", 0.1)
    assert run("hung")[0] == {"hung": {"error": "It gave no answer within 0.1 s."}}


def test_the_command_times_one_peer_on_its_own_workloads(monkeypatch, capsys):
    def answers(specs, verbose):
        return ((job, {"ms": spec["T"]}) for job, spec in specs.items())

    monkeypatch.setattr(command, "run_peers", answers)
    assert command.main(["unsloth", "qwen3-4b-lora"]) == 0
    line = json.loads(capsys.readouterr().out)
    assert line == {"peer": "unsloth", "workload": "qwen3-4b-lora", "ms": 2048}
    assert "choose from qwen3-4b-qlora-short" in command.main(["unsloth", "wkv7-long"])
    assert command.main(["nobody", "wkv7-long"]).startswith("Usage")
