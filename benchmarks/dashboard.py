"""Take a screenshot of the dashboard during a run, with Chromium: python -m benchmarks.dashboard OUT.png"""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.scale import make_lazy_points
from pipeline.runtime.progress import Progress
from pipeline.settings import Settings
from pipeline.workflows.run import run_pipeline

# Returns the task names in Dask's task stream, which is the only table with a `worker_thread` column.
TASK_NAMES_SCRIPT = """() => [...(window.Bokeh?.documents[0]?.all_models ?? [])]
    .filter(model => model.data?.worker_thread).flatMap(model => [...model.data.name])"""
OFFLINE_FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
TIMEOUT_MILLISECONDS = 90_000


class DashboardObserver(Progress):
    """Opens a job's dashboard, and captures it when two thirds of the tasks of `stage` have finished."""

    def __init__(self, stage, screenshot_path):
        self.stage, self.screenshot_path, self.stack, self.errors = stage, screenshot_path, ExitStack(), []

    def log_message(self, message):
        if message.startswith("dashboard: "):
            self.address = message.removeprefix("dashboard: ")
            chromium = self.stack.enter_context(sync_playwright()).chromium
            browser = chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)
            self.page = browser.new_page(viewport={"width": 1280, "height": 800})
            self.page.set_default_timeout(TIMEOUT_MILLISECONDS)
            self.page.on("pageerror", self._record_error)
            self.page.goto(self.address)
            self.dask_frame = self.page.frames[1]
            self.dask_frame.wait_for_function("() => window.Bokeh?.documents[0]?.is_idle")

    def track(self, stage, finished, total):
        for done_count, item in enumerate(super().track(stage, finished, total), 1):
            if stage == self.stage and done_count == 2 * total // 3:
                self.done_count, self.task_count, self.log_line = (
                    done_count,
                    total,
                    self.status.format_line(self.status.steps[-1]),
                )
                with self.stack:
                    self._capture_page()
            yield item

    def _record_error(self, error):
        if "/job" in (error.stack or ""):  # Ignore errors in Dask's page.
            self.errors.append(error.message)

    def _capture_page(self):
        self.page.get_by_text(self.log_line.partition(" tasks")[0]).wait_for()
        self.dask_frame.wait_for_function(f"() => ({TASK_NAMES_SCRIPT})().includes('assemble-solve')")
        self.page.screenshot(path=self.screenshot_path)
        self.page_state = {
            "line": self.page.locator(".line").inner_text(),
            "stage": self.page.locator("li.current").inner_text(),
            "tiles": self.page.locator("svg rect").count(),
            "tiles done": self.page.locator("svg rect.done").count(),
            "tasks": set(self.dask_frame.evaluate(TASK_NAMES_SCRIPT)),
            "errors": self.errors,
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        observer = DashboardObserver("fit level 0", sys.argv[1])
        settings = Settings.load(resolution=1, spacing=1, tile_size=256)
        run_pipeline(
            make_lazy_points(10_000_000, 2000), Path(directory) / "dem.tif", None, settings, observer
        )
        print(observer.page_state)
