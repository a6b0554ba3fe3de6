import json
import re

import pytest

from scripts.command_reference import command_reference, commands
from scripts.doc_tables import CHART, PAGES, TABLES, filled
from scripts.figure_tables import peers, peers_chart, read
from scripts.record_figure import record
from scripts.scaling_tables import Network, expected_ms

STALE = "run python -m scripts.doc_tables"


def test_the_generated_tables_are_those_of_the_reports_and_the_code():
    pages = [path.read_text("utf-8") for path in PAGES]
    assert sorted(re.findall(r"<!-- table: (.*) -->", "".join(pages))) == sorted(TABLES)
    assert [filled(page) for page in pages] == pages, STALE


def test_the_chart_is_that_of_the_benchmarks_report():
    assert CHART.read_text("utf-8") == peers_chart(read("bench")), STALE


def test_a_record_keeps_each_cases_verdict_and_worst_tensors_on_one_line():
    errors = {"loss": 2e-4, "logits": 1e-5, "op a.y": 2e-3, "op b.y": 9e-4, "graph loss": 0}
    bounds = dict.fromkeys(errors, 1e-3) | {"op a.y": 1e-2, "graph loss": 0}
    good = {"name": "b", "precision": "fast", "passed": True, "errors": errors, "bounds": bounds}
    bad = good | {"name": "a", "passed": False, "errors": errors | {"logits": None}}
    text = record({"device": "GPU", "cases": [good, bad]})
    assert text == record({"device": "GPU", "cases": [bad, good]})
    assert len(text.splitlines()) == 2 + 2
    first, second = json.loads(text)["cases"]
    assert (first["passed"], first["worst"]["model"]["tensor"]) == (False, "logits")
    assert second["worst"] == {
        "model": {"tensor": "loss", "error": 2e-4, "bound": 1e-3, "of": 2},
        "op": {"tensor": "b.y", "error": 9e-4, "bound": 1e-3, "of": 2},
        "graph": {"tensor": "loss", "error": 0, "bound": 0, "of": 1},
    }


def test_a_record_of_planted_bugs_drops_their_details():
    kept = {"name": "a", "file": "a.cu", "status": "caught", "backend": "cuda", "named": "op"}
    text = record({"passed": True, "bugs": [kept | {"detail": "Many words."}]})
    assert json.loads(text) == {"passed": True, "bugs": [kept]}


def test_a_record_of_mutants_counts_the_caught_and_lists_the_others():
    survivor = {"name": "b", "kind": "clamp", "verdict": "same"}
    text = record({"mutants": [survivor, *2 * [survivor | {"verdict": "caught"}]]})
    assert json.loads(text) == {"caught": {"clamp": 2}, "mutants": [survivor]}


def test_each_command_lists_its_flags_and_a_shared_one_is_explained_once():
    sections = dict(part.split("\n", 1) for part in command_reference().split("### ")[1:])
    sections["`gradgate plan`"] += sections["`gradgate train`"]
    for name, command in commands().items():
        flags = {p.opts[0] for p in command.params if p.param_type_name == "option"}
        assert set(re.findall(r"`(--[\w-]+)", sections[f"`gradgate {name}`"])) == flags
    assert command_reference().count("| `--quantize ") == 1


def test_fp8_is_compared_with_the_best_peer_of_each_precision():
    times = {"peft": 40.0, "unsloth (uncompiled)": 20.0, "torchao-rowwise": 15.0}
    fp8 = {"name": "tuning", "precision": "fp8", "ms": 10.0, "peak_gib": 1.0, "peers": times}
    fp8["peer_gib"] = dict.fromkeys(times, 2.0)
    fp8["peer_versions"] = {key: {"peft": "1", "unsloth": "2", "torchao": "3"} for key in times}
    fast = fp8 | {"precision": "fast", "ms": 16.0, "peers": {"peft": 40.0}}
    assert peers({"workloads": [fast, fp8]}).splitlines()[2:] == [
        "| `tuning` | bfloat16 | PEFT 1 | 40 | 2.50× | 50% of 2.0 GiB |  |",
        "| `tuning` | FP8 against bfloat16 | Unsloth 2 (uncompiled) | 20 | 2.00× | "
        "50% of 2.0 GiB | PEFT 1: 40 |",
        "| `tuning` | FP8 | rowwise FP8 torchao 3 | 15 | 1.50× | 50% of 2.0 GiB |  |",
    ]


def test_the_scaling_hides_only_what_overlaps():
    alone = {"ms": 31, "complete_ms": [10, 11, 30], "reduced_bytes": [4e6] * 3, "batches_ms": 1}
    alone["gathered_bytes"] = 8e6
    # A bucket takes 3 ms and 3 hops at 1 GB/s, and 30 ms at a tenth of that.
    assert expected_ms(alone, 0, Network("", 4, 1, 100)) == pytest.approx(33.3 + 0.3 + 1 + 6.3)
    assert expected_ms(alone, 0, Network("", 4, 0.1, 0)) == pytest.approx(10 + 90 + 1 + 60)
    assert expected_ms(alone | {"batches_ms": 50}, 10**6, Network("", 4, 1, 0)) == 50 + 18
