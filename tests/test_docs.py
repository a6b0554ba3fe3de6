from scripts.doc_tables import CHART, DOCS, TABLES, filled, peers, peers_chart, side_by_side


def test_the_docs_tables_are_those_of_the_committed_reports():
    pages = [path.read_text("utf-8") for path in DOCS.glob("*.md")]
    assert sum(page.count("<!-- table:") for page in pages) == len(TABLES)
    assert [filled(page) for page in pages] == pages


def test_so_is_the_chart():
    assert CHART.read_text("utf-8") == peers_chart()


def test_peers_that_ran_side_by_side_get_rows_and_the_fastest_replaces_a_slower_record():
    workload = {"name": "qwen3-4b-lora", "precision": "fast", "ms": 10.0, "peak_gib": 1.0}
    workload["peers"] = {"peft": 40.0, "unsloth (uncompiled)": 20.0}
    workload["peer_gib"] = {"peft": 4.0, "unsloth (uncompiled)": 2.0}
    workload["peer_versions"] = {"peft": {"peft": "1"}, "unsloth (uncompiled)": {"unsloth": "2"}}
    report = {"workloads": [workload]}
    best = "| Unsloth 2 (uncompiled) | 20 | 2.00× | 50% of 2.0 GiB |"
    assert side_by_side(report).splitlines()[2:] == [
        f"| `qwen3-4b-lora` | 10 {best}",
        "|  |  | PEFT 1 | 40 | 4.00× | 25% of 4.0 GiB |",
    ]
    assert best in peers(report)
