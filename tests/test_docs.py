from scripts.doc_tables import DOCS, TABLES, filled


def test_the_docs_tables_are_those_of_the_committed_reports():
    pages = [path.read_text("utf-8") for path in DOCS.glob("*.md")]
    assert sum(page.count("<!-- table:") for page in pages) == len(TABLES)
    assert [filled(page) for page in pages] == pages
