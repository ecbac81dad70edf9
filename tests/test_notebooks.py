"""Every notebook runs from top to bottom, and is stored with its outputs."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_the_outputs_that_it_stores(path, tmp_path):
    def shown(notebook):
        return [
            [output.output_type for output in cell.outputs if output.output_type != "stream"]
            for cell in notebook.cells
            if cell.cell_type == "code"
        ]

    notebook = nbformat.read(path, as_version=4)
    stored = shown(notebook)
    assert any(stored)
    assert shown(NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()) == stored
