"""The configuration of the site that `make docs` builds with Sphinx."""

import base64
import shutil
from pathlib import Path

import nbformat

from pipeline import __version__

DOCS = Path(__file__).parent

project, release, html_title = "terrafit", __version__, "terrafit"
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx_copybutton", "sphinx_design"]
exclude_patterns = ["_build", "**/.ipynb_checkpoints"]
html_theme, html_static_path, html_css_files = "furo", ["_static"], ["site.css"]
html_show_copyright = html_show_sourcelink = False
myst_enable_extensions, myst_heading_anchors = ["colon_fence", "dollarmath"], 4
nb_execution_mode = "off"  # The notebooks are stored with their outputs, and the tests run them.
autodoc_member_order, autodoc_typehints = "bysource", "none"
default_role = "literal"  # Docstrings quote names in single backticks.


def copy_notebooks(_app):
    """Copy the notebooks into the source directory, and write the first figure of each for the gallery."""
    shutil.copytree(DOCS.parent / "notebooks", DOCS / "notebooks", dirs_exist_ok=True)
    (directory := DOCS / "_build/thumbnails").mkdir(parents=True, exist_ok=True)
    for path in DOCS.glob("notebooks/*.ipynb"):
        outputs = (output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ()))
        image = next(output.data["image/png"] for output in outputs if "image/png" in output.get("data", ()))
        (directory / f"{path.stem}.png").write_bytes(base64.b64decode(image))


def redirect_links(_app, _name, source):
    """Point the links in `source` that leave `docs/` at the site's copies of their targets."""
    source[0] = source[0].replace("](../notebooks/", "](notebooks/").replace("](../README.md", "](index.md")


def escape_formulas(_app, _kind, _name, _member, _options, lines):
    """Escape the bars in the docstring `lines`, which denote magnitudes and not substitutions."""
    lines[:] = [line.replace("|", r"\|") for line in lines]


def skip_foreign_members(_app, _kind, _name, member, _is_skipped, _options):
    """Skip the methods that scikit-learn gives its estimators. None leaves a `member` to the usual rules."""
    return (getattr(member, "__module__", None) or "").startswith("sklearn") or None


def setup(app):
    """Register the hooks above."""
    app.connect("builder-inited", copy_notebooks)
    app.connect("source-read", redirect_links)
    app.connect("autodoc-skip-member", skip_foreign_members)
    app.connect("autodoc-process-docstring", escape_formulas)
