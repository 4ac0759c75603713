"""Run the notebooks and store their outputs: TERRAFIT_BOSTON=boston.csv python docs/run_notebooks.py"""

import base64
import io
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image


def quantize_png(encoded):
    """Return the base64 PNG `encoded`, reduced to 256 colours."""
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(base64.b64decode(encoded))).convert("RGB")
    image.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1).save(buffer, "PNG", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def clean_outputs(cell):
    """Compress the images of `cell`, and drop its progress lines and plain text with local paths."""
    cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    for data in (output.get("data", {}) for output in cell.outputs):
        if "text/html" in data:
            data.pop("text/plain", None)
        if "image/png" in data:
            data["image/png"] = quantize_png(data["image/png"])


if __name__ == "__main__":
    for path in sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb")):
        notebook = NotebookClient(nbformat.read(path, as_version=4), record_timing=False).execute()
        for cell in notebook.cells:
            if cell.cell_type == "code":
                clean_outputs(cell)
        nbformat.write(notebook, path)
