"""The notebooks run, and are stored with their images, which docs/run_notebooks.py regenerates."""

import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
MAX_NOTEBOOK_BYTES = 250_000
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def has_images(notebook):
    return any("image/png" in output.get("data", ()) for output in list_outputs(notebook))


@parametrize_notebooks
def test_stored_notebook_is_small_and_has_images(path):
    notebook = nbformat.read(path, as_version=4)
    assert has_images(notebook) and path.stat().st_size < MAX_NOTEBOOK_BYTES
    for output in list_outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        texts = [text for mime_type, text in output.get("data", {}).items() if mime_type.startswith("text/")]
        assert not re.search(
            r"(?<![\w+/])/(tmp|home|Users|var|root|opt)/", "".join([*texts, output.get("text", "")])
        )


@pytest.mark.slow
@parametrize_notebooks
def test_notebook_runs(path, request, monkeypatch, tmp_path):
    # The `data` fixture skips the test if the public data is absent, but a notebook must run without it.
    if os.environ.get("TERRAFIT_TEST_DATA"):
        monkeypatch.setenv("TERRAFIT_BOSTON", str(request.getfixturevalue("data").resolve() / "boston.csv"))
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert has_images(notebook)
