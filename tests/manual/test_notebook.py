"""The example notebook runs in a real kernel, and its model learns what it says."""

import nbformat
import pytest
from nbclient import NotebookClient

from scripts.doc_tables import ROOT


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


@pytest.mark.slow
def test_it_trains_plots_chats_and_exports(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    notebook = nbformat.read(ROOT / "examples/fine_tune.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    *_, plotted, chatted, exported = (x for x in notebook.cells if x.cell_type == "code")
    assert any("image/png" in output.get("data", ()) for output in plotted.outputs)
    assert printed(chatted) == "Sum: 9\n"
    assert all(name in printed(exported) for name in ("README.md", "model.safetensors"))
