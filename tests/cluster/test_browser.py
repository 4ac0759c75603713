"""The dashboard in a real browser. Run `make test-cluster`."""

import shutil

import pytest

from benchmarks.dashboard import DashboardObserver
from pipeline.settings import Settings
from pipeline.workflows.run import run_pipeline
from tests.pipeline.servers import SMALL_TILES
from tests.pipeline.support import compute_waves, sample_randomly


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_dashboard_in_browser_matches_log(tmp_path):
    observer = DashboardObserver("fit level 0", tmp_path / "dashboard.png")
    settings = Settings.load(dashboard="0", chunk_size=5000, **SMALL_TILES)
    run_pipeline(
        sample_randomly(compute_waves, 40_000, 200, 0.03), tmp_path / "a.tif", None, settings, observer
    )
    page_state, done_count, task_count = observer.page_state, observer.done_count, observer.task_count
    assert observer.address.startswith("http://127.0.0.1:") and 0 < done_count < task_count
    assert page_state["line"].startswith(
        f"Stage 3 of 4, fitting the tiles: {done_count} of {task_count} tasks, "
    )
    assert page_state["line"].split(", ")[:2] == observer.log_line.split(", ")[:2]
    assert page_state["line"].endswith(" left")
    assert page_state["stage"] == "Fitting the surface"
    assert (page_state["tiles"], page_state["tiles done"]) == (task_count, done_count)
    assert page_state["tasks"] >= {"read", "sort", "assemble-solve"} and page_state["errors"] == []
