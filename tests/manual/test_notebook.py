"""The example notebook runs in a real kernel, and its model learns what it says."""

import nbformat
import pytest
from nbclient import NotebookClient

from scripts.doc_tables import ROOT


@pytest.mark.slow
def test_it_trains_plots_chats_and_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/fine_tune.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    *_, [plot], [reply], exported = (x.outputs for x in notebook.cells if x.cell_type == "code")
    assert "image/png" in plot.data
    assert reply.text == "Sum: 9\n"
    assert all(name in exported[-1].text for name in ("README.md", "model.safetensors"))
