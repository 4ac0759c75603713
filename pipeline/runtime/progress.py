"""Progress reporting: a job's stages and steps, its status, and its display in a terminal or a log."""

import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple, override

import numpy as np

# The maximum number of cells along a side of the tile map, which keeps it small enough to send often.
MAX_MAP_SIDE = 96


# The delay before the first log line, and the interval between later ones. Both are heuristics: a quick job
# needs no lines.
FIRST_LINE_SECONDS, LINE_SECONDS = 10.0, 30.0
REDRAW_SECONDS, BAR_WIDTH = 0.1, 20

_verbose: ContextVar[bool] = ContextVar("verbose", default=False)


class Stage(Enum):
    """A top-level phase of a job, as it is shown to the user."""

    READ = "Reading the points"
    PREPARE = "Preparing the points"
    FIT = "Fitting the surface"
    CHECK = "Checking the accuracy"
    WRITE = "Making the output"


READ, PREPARE, FIT, CHECK, WRITE = Stage


class Step(NamedTuple):
    """A group of tasks within a stage."""

    stage: Stage | None  # None for a step that several stages use.
    title: str
    # The step's typical percentage of a job's time, used to estimate the remaining time. The values are
    # rounded from a run of a billion points. Quick or uncommon steps have no cost.
    cost: float = 0.0


# The keys are the names that `Engine.stream` is given.
STEPS = {
    "read": Step(READ, "reading the inputs", 25),
    "hash": Step(None, "taking the files' checksums"),
    "find no-data": Step(PREPARE, "looking for no-data values"),
    "find seabed": Step(PREPARE, "telling the seabed from the water"),
    "sample": Step(None, "taking a sample"),
    "look for ground": Step(PREPARE, "looking for ground points"),
    "check returns": Step(PREPARE, "looking for multiple returns"),
    "collect": Step(WRITE, "collecting the classes"),
    "learn": Step(PREPARE, "learning from the classified ground"),
    "classify": Step(PREPARE, "finding the ground"),
    "regroup": Step(PREPARE, "grouping the points by area"),
    "sort": Step(PREPARE, "sorting the points by area", 20),
    "sort other returns": Step(PREPARE, "sorting the non-ground returns"),
    "free": Step(None, "removing temporary files"),
    "lines": Step(None, "comparing the survey lines"),
    "spacing": Step(None, "measuring the point spacing"),
    "count": Step(None, "measuring the point density"),
    "align": Step(PREPARE, "aligning the survey"),
    "measure": Step(FIT, "measuring the noise"),
    "tune": Step(FIT, "choosing the smoothing"),
    "place": Step(FIT, "placing the centres"),
    "verify": Step(FIT, "checking the stored tiles"),
    "tally": Step(FIT, "finding dense and sparse areas"),
    "locate": Step(FIT, "finding the tiles that changed"),
    "summarise": Step(FIT, "indexing the points", 12),
    "fit broadly": Step(FIT, "fitting the broad shape"),
    "fit": Step(FIT, "fitting the tiles", 35),
    "shards": Step(FIT, "fitting the changes"),
    "find water": Step(FIT, "looking for water"),
    "level water": Step(FIT, "levelling the water"),
    "check": Step(CHECK, "comparing the points with the surface"),
    "cross-validate": Step(CHECK, "predicting points that were held out"),
    "noise": Step(WRITE, "measuring the noise between surveys"),
    "reach": Step(WRITE, "finding the areas that have points"),
    "grid": Step(WRITE, "gridding", 8),
    "overviews": Step(WRITE, "making the overviews"),
    "contours": Step(WRITE, "drawing the contours"),
    "dense block": Step(WRITE, "drawing dense contours"),
    "mesh": Step(WRITE, "triangulating"),
    "volume": Step(WRITE, "summing the volumes"),
    "draw": Step(WRITE, "drawing the maps"),
    "predict": Step(WRITE, "finding the heights"),
    "write": Step(WRITE, "writing the points"),
}


def get_step(name: str) -> Step:
    """Return the step called `name`, which may end in a lattice level. Level 0 is the finest."""
    if match := re.fullmatch(r"(\w+)( level)? (\d+)", name):
        name = "fit broadly" if match[1] == "fit" and int(match[3]) else match[1]
    return STEPS.get(name) or Step(None, name)


class TileMap:
    """The completion of a step's tiles. If there are many tiles, each cell of the map aggregates several."""

    def __init__(self, title: str, tile_indices: Sequence[tuple[int, int]]) -> None:
        """`tile_indices` has each task's tile column and row, which increase to the east and north."""
        cells = np.array(tile_indices) - np.min(tile_indices, axis=0)
        cells, self._cell_indices = np.unique(
            cells // (cells.max() // MAX_MAP_SIDE + 1), axis=0, return_inverse=True
        )
        self.title, self._cells, self._total_counts = title, cells, np.bincount(self._cell_indices.ravel())
        self._done_counts = np.zeros(len(cells), int)

    def mark_done(self, task_index: int) -> None:
        """Record that the task at `task_index` has finished."""
        self._done_counts[self._cell_indices[task_index]] += 1

    def list_cells(self) -> list[list[int]]:
        """Return [column, row, finished tile count, total tile count] for each occupied cell."""
        cells: list[list[int]] = np.column_stack(
            [self._cells, self._done_counts, self._total_counts]
        ).tolist()
        return cells


@dataclass
class StepProgress:
    """The task counts and timing of one step."""

    step: Step
    total_count: int
    start_time: float
    done_count: int = 0

    seconds: float = 0.0  # The time from `start_time` until the latest task finished.

    def record_completion(self) -> None:
        """Count one more finished task, and update `seconds`."""
        self.done_count, self.seconds = self.done_count + 1, time.monotonic() - self.start_time


class JobStatus:
    """A job's current stage and its steps so far. Without a `plan`, each stage is appended when it starts."""

    def __init__(self, plan: Sequence[Stage] = ()) -> None:
        self.stages, self._is_planned, self.stage_index = list(plan), bool(plan), 0
        self.start_time, self.steps = time.monotonic(), list[StepProgress]()
        self.tile_map: TileMap | None = None

    def start_step(self, step: Step, total_count: int) -> StepProgress:
        """Start `step`, which has `total_count` tasks, and return its counter.

        The stage index never decreases.
        """
        if step.stage and step.stage not in self.stages and not self._is_planned:
            self.stages.append(step.stage)
        if step.stage in self.stages:
            self.stage_index = max(self.stage_index, self.stages.index(step.stage))
        self.steps.append(StepProgress(step, total_count, time.monotonic()))
        return self.steps[-1]

    @property
    def elapsed(self) -> float:
        """The seconds since the job started."""
        return time.monotonic() - self.start_time

    def estimate_remaining_seconds(self, current: StepProgress) -> float | None:
        """Estimate the job's remaining time, or return None if no task of `current` has finished.

        The `current` step is extrapolated from its own rate, and later steps from their costs and the job's
        rate.
        """
        if not current.done_count:
            return None
        step_seconds = current.seconds * (current.total_count / current.done_count - 1)
        costed = [other for other in self.steps if other.step.cost and other.done_count]
        if not costed:
            return step_seconds
        started_steps = {other.step for other in self.steps}
        seconds_per_cost = sum(t.seconds * t.total_count / t.done_count for t in costed) / sum(
            s.cost for s in {t.step for t in costed}
        )
        remaining_steps = (
            step
            for step in STEPS.values()
            if step.stage in self.stages[self.stage_index :] and step not in started_steps
        )
        return step_seconds + seconds_per_cost * sum(step.cost for step in remaining_steps)

    def format_heading(self) -> str:
        """Return text such as "Stage 2 of 4"."""
        return f"Stage {self.stage_index + 1} of {len(self.stages)}" if self.stages else "Starting"

    def format_times(self, current: StepProgress) -> str:
        """Return the elapsed time and the remaining time, estimated during the `current` step."""
        remaining = self.estimate_remaining_seconds(current)
        return f"{format_duration(self.elapsed)} so far" + (
            f", about {format_duration(max(remaining, 0.1))} left" if remaining else ""
        )

    def format_line(self, current: StepProgress) -> str:
        """Return the status line of the `current` step: its stage, title, task counts and times."""
        count = f"{current.done_count:,} of {current.total_count:,} task{'s' * (current.total_count > 1)}"
        return f"{self.format_heading()}, {current.step.title}: {count}, {self.format_times(current)}"

    def to_json(self) -> dict[str, Any]:
        """Return the status that the dashboard shows, as JSON data."""
        current = self.steps[-1] if self.steps else None
        return {
            "line": self.format_line(current) if current else self.format_heading(),
            "share": current.done_count / current.total_count if current else 0,
            "stages": [stage.value for stage in self.stages],
            "at": self.stage_index,
            "map": self.tile_map and {"title": self.tile_map.title, "cells": self.tile_map.list_cells()},
        }


def format_duration(seconds: float) -> str:
    """Format `seconds` as seconds, minutes, or hours and minutes."""
    if seconds < 100:
        return f"{seconds:.{int(seconds < 10)}f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 100 else f"{minutes // 60} h {minutes % 60} min"


class Progress:
    """Tracks a job's status, which a dashboard may show. This base class prints nothing."""

    @cached_property
    def status(self) -> JobStatus:
        """The status of the current job."""
        return JobStatus()

    def set_stages(self, *stages: Stage) -> None:
        """Start a job that consists of `stages`. This is optional for a job of one stage."""
        self.status = JobStatus(stages)

    def log_message(self, message: str) -> None:
        """Report `message` to the user. This base class discards it."""

    def track[Item](self, stage: str, finished: Iterable[Item], total: int) -> Iterator[Item]:
        """Yield and count the `total` results in `finished`, as the step whose key in STEPS is `stage`."""
        current = self.status.start_step(get_step(stage), total)
        try:
            self._show_step(current)
            for item in finished:
                current.record_completion()
                self._show_step(current)
                yield item
        finally:
            self._clear_line()

    def _show_step(self, current: StepProgress) -> None:
        pass

    def _clear_line(self) -> None:
        pass


class _SilentProgress(Progress):
    """Has no state, so any number of jobs can share it."""

    @override
    def track[Item](self, stage: str, finished: Iterable[Item], total: int) -> Iterator[Item]:
        yield from finished


SILENT: Progress = _SilentProgress()


class LogProgress(Progress):
    """Writes timestamped lines to standard error periodically and, if `verbose`, as each step ends."""

    def __init__(self, *, verbose: bool = False) -> None:
        self.verbose, self._next_update_time = verbose, time.monotonic() + FIRST_LINE_SECONDS

    @override
    def log_message(self, message: str) -> None:
        self._clear_line()
        print(f"{time.strftime('%H:%M:%S')} {message}", file=sys.stderr)

    def _show_step(self, current: StepProgress) -> None:
        if (self.verbose and current.done_count == current.total_count) or (
            current.done_count and time.monotonic() > self._next_update_time
        ):
            self.log_message(self.status.format_line(current))
            self._next_update_time = time.monotonic() + LINE_SECONDS


class BarProgress(LogProgress):
    """Redraws a progress bar on one terminal line, and leaves no output unless `verbose`."""

    def _show_step(self, current: StepProgress) -> None:
        if self.verbose and current.done_count == current.total_count:
            self.log_message(self.status.format_line(current))
        elif not current.done_count or time.monotonic() > self._next_update_time:
            self._next_update_time = time.monotonic() + REDRAW_SECONDS
            line, width = self.status.format_line(current), shutil.get_terminal_size().columns - 1
            bar = f"[{'#' * (BAR_WIDTH * current.done_count // current.total_count):<{BAR_WIDTH}}] "
            print(
                f"\r{bar + line if len(bar + line) <= width else line[:width]}\x1b[K", end="", file=sys.stderr
            )

    def _clear_line(self) -> None:
        print("\r\x1b[K", end="", file=sys.stderr)


@contextmanager
def set_verbosity(*, verbose: bool) -> Iterator[None]:
    """Set `verbose` for the running command, which then prints a line for each step."""
    token = _verbose.set(verbose)
    try:
        yield
    finally:
        _verbose.reset(token)


def create_progress() -> Progress:
    """Return a progress bar if standard error is a terminal, and otherwise a line logger."""
    return (BarProgress if sys.stderr.isatty() else LogProgress)(verbose=_verbose.get())
