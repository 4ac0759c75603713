"""Progress reports in a log, in a terminal and on the dashboard."""

import json
import re
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pytest

import pipeline
from pipeline.runtime import progress as progress_module
from pipeline.runtime.engine import Engine
from pipeline.runtime.progress import (
    FIT,
    MAX_MAP_SIDE,
    PREPARE,
    READ,
    SILENT,
    STEPS,
    WRITE,
    BarProgress,
    LogProgress,
    TileMap,
)
from pipeline.settings import Settings
from tests.pipeline.servers import find_free_port, wait_until


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, strftime=lambda _: "12:00:00")
    monkeypatch.setattr(progress_module, "time", clock)
    return clock


def simulate_step(progress, clock, step, task_count, seconds):
    def finish_tasks():
        for _ in range(task_count):
            clock.now += seconds / task_count
            yield

    list(progress.track(step, finish_tasks(), task_count))


def simulate_job(progress, clock, time_scale):
    """Simulate a job in which each step takes its typical fraction of 100 * `time_scale` seconds."""
    progress.set_stages(READ, PREPARE, FIT, WRITE)
    for step in ("read", "sort", "summarise", "fit", "grid"):
        simulate_step(progress, clock, step, 10, time_scale * STEPS[step].cost)
        simulate_step(progress, clock, "free", 1, 0)


def test_a_quick_job_logs_nothing_unless_it_is_verbose(clock, capsys):
    simulate_job(LogProgress(), clock, 0.05)
    assert capsys.readouterr().err == ""
    simulate_job(LogProgress(verbose=True), clock, 0.05)
    assert len(capsys.readouterr().err.splitlines()) == 10


def test_a_long_job_logs_its_stage_its_totals_and_the_time_left(clock, capsys):
    simulate_job(LogProgress(), clock, 1)
    assert [line.removeprefix("12:00:00 ") for line in capsys.readouterr().err.splitlines()] == [
        "Stage 1 of 4, reading the inputs: 5 of 10 tasks, 12 s so far, about 88 s left",
        "Stage 2 of 4, sorting the points by area: 9 of 10 tasks, 43 s so far, about 57 s left",
        "Stage 3 of 4, fitting the tiles: 5 of 10 tasks, 75 s so far, about 26 s left",
    ]


def test_bar_fits_terminal_width_and_is_cleared(clock, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    simulate_job(BarProgress(), clock, 1)
    lines = capsys.readouterr().err.replace("\x1b[K", "").split("\r")
    assert any(line.startswith("Stage 4 of 4, gridding: 5 of 10 tasks") for line in lines)
    assert max(map(len, lines)) < 60 and lines[-1] == "" and "\n" not in "".join(lines)


def test_every_step_has_a_label():
    source = "".join(path.read_text() for path in Path(pipeline.__file__).parent.rglob("*.py"))
    names = set(re.findall(r'(?:engine\.(?:map|gather|stream)|\.track)\(\s*"([^"]+)"', source))
    assert len(names) > 10 and names - set(STEPS) == set()


def test_a_map_of_very_many_tiles_stays_small():
    tiles = TileMap("", [(column, row) for column in range(-500, 500) for row in range(20)])
    tiles.mark_done(0)
    assert len(tiles.list_cells()) <= 2 * MAX_MAP_SIDE and tiles.list_cells()[0][:3] == [0, 0, 1]
    assert sum(cell[3] for cell in tiles.list_cells()) == 20_000


def test_dashboard_reports_progress_of_silent_job():
    def fetch_finished_job():
        with urlopen(f"http://127.0.0.1:{port}/job.json") as response:
            return next((job for job in json.load(response)["jobs"] if job["share"] == 1), None)

    port = find_free_port()
    with Engine.start(Settings(dashboard=str(port)), SILENT) as engine:
        engine.progress.set_stages(READ, FIT)
        engine.gather("fit level 0", [engine.submit("abs", abs, n) for n in (1, 2)], 2, [(4, 7), (5, 9)])
        job = wait_until(fetch_finished_job)
    assert job["line"].startswith("Stage 2 of 2, fitting the tiles: 2 of 2 tasks")
    assert job["map"]["cells"] == [[0, 0, 1, 1], [1, 2, 1, 1]]
