from scripts.doc_tables import DOCS, filled


def test_the_docs_tables_are_those_of_the_committed_reports():
    pages = [path.read_text("utf-8") for path in DOCS.glob("*.md")]
    assert sum("<!-- table:" in page for page in pages) == 2
    assert [filled(page) for page in pages] == pages
