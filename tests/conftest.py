import os
from functools import cache
from pathlib import Path

import pytest
import typer.testing
from hypothesis import settings

from pipeline.runtime.process import configure_process

# The command's settings for garbage collection, the allocator and BLAS save a sixth of the tests' time.
configure_process()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def cache_command():
    """Build the command's parser once, and not for each of several thousand calls."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.testing, "_get_command", cache(typer.main.get_command))
        yield


@pytest.fixture(scope="session", autouse=True)
def skip_disk_syncs():
    """Make `os.fsync` return at once. It matters only after a power failure, and takes a tenth of the time.

    Commands in child processes still call it, and the tests of crashes count and interrupt its calls.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _descriptor: None)
        yield


@pytest.fixture
def skip_figures(monkeypatch):
    """Leave a report's figures empty, since Matplotlib takes most of a small report's time."""
    monkeypatch.setattr("pipeline.products.report.figures._encode_png", lambda _figure: b"")


@pytest.fixture(scope="session")
def data():
    """Return the directory of public test data, which is not in the repository."""
    if not (directory := os.environ.get("TERRAFIT_TEST_DATA")):
        pytest.skip("TERRAFIT_TEST_DATA does not name the directory of public test data")
    return Path(directory)
