from scripts.doc_tables import CHART, DOCS, TABLES, filled, peers_chart


def test_the_docs_tables_are_those_of_the_committed_reports():
    pages = [path.read_text("utf-8") for path in DOCS.glob("*.md")]
    assert sum(page.count("<!-- table:") for page in pages) == len(TABLES)
    assert [filled(page) for page in pages] == pages


def test_so_is_the_chart():
    assert CHART.read_text("utf-8") == peers_chart()
