"""The interface through which stages run tasks, whether inline, on threads or on Dask."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, suppress
from typing import Any

from pipeline.errors import TerrafitError
from pipeline.paths.outputs import Output
from pipeline.runtime.progress import SILENT, Progress, TileMap, get_step
from pipeline.settings import Settings
from pipeline.store.files import Files
lazy from pipeline.runtime.dask_engine import DaskEngine
lazy from pipeline.runtime.local_engines import ThreadEngine

# An engine's handle on a task. Pass it to the same engine: as another task's argument, or to get the result.
type Future = Any
# The column and row of each task's tile, increasing to the east and to the north.
type TileIndices = Sequence[tuple[int, int]]
# Tasks in flight for each thread: one running and one queued, the minimum that keeps a thread busy.
TASKS_PER_THREAD = 2
# Items are batched, because each task costs the client and the scheduler a few milliseconds. A batch has up
# to this many items, provided that each thread gets this many tasks for load balancing. Both are heuristics.
MAX_ITEMS_PER_TASK, MIN_TASKS_PER_THREAD = 8, 3
# Items that take about a millisecond each are batched by this many, which outweighs a task's overhead.
SMALL_ITEMS_PER_TASK = 64
POINTS_PER_REMOVAL = 10_000_000  # Deleting this many takes about as long as the overhead of a few tasks.
# A job of this many points takes from five to twenty seconds on two cores. That is too short to watch on a
# dashboard, and Dask would add up to a tenth to it.
SMALL_JOB_POINTS = 20_000_000


class Engine(ABC):
    """Runs tasks, `thread_count` at a time, and reports their progress."""

    def __init__(self, progress: Progress, thread_count: int = 1) -> None:
        self.progress, self.thread_count = progress, thread_count

    @staticmethod
    def start(
        settings: Settings, progress: Progress, point_count: float = math.inf
    ) -> AbstractContextManager[Engine]:
        """Open an engine for a job of `point_count` points.

        It uses the Dask cluster in `settings`, the caller's default client, or an in-process cluster. If
        `point_count` is at most SMALL_JOB_POINTS and nothing requests Dask, it uses a thread pool instead.
        """
        if point_count <= SMALL_JOB_POINTS and not (settings.requires_dask or _has_default_client()):
            return ThreadEngine.open_pool(settings, progress)

        return DaskEngine.open_cluster(settings, progress)

    @abstractmethod
    def submit(self, name: str, task: Callable[..., Any], *arguments: Any, priority: int = 0) -> Future:
        """Start `task(*arguments)`, labelled `name`. Futures among `arguments` are replaced by their results.

        On Dask, tasks with a higher `priority` run first.
        """

    def submit_data(self, name: str, task: Callable[..., Any], data: Any, *arguments: Any) -> Future:
        """Start `task(data, *arguments)`, labelled `name`.

        `data` is a large value in the caller's memory.
        """
        return self.submit(name, task, data, *arguments)

    @abstractmethod
    def submit_lazy(
        self, name: str, task: Callable[..., Any], chunks: Sequence[Any], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[Future]:
        """Start `task(chunks[i], *arguments[i])`, labelled `name`, for each of the Dask delayed `chunks`.

        Dependencies that the chunks share are computed once.
        """

    @abstractmethod
    def _stream(self, futures: Iterator[Future]) -> Generator[tuple[int, Any]]:
        """Yield each future's index and result, in order of completion."""

    def can_workers_access(self, directory: Output) -> bool:  # noqa: ARG002 (subclasses use it)
        """Return whether tasks can access `directory`, which exists for the caller."""
        return True

    def require_shared_store(self, files: Files) -> None:
        """Raise TerrafitError if the workers cannot access the store `files`, before a task fails on it."""
        if not self.can_workers_access(files.root):
            remedy = "Give a store (--store, or store= in Python) on S3 or on a disk that they share."
            if not files.durable:
                remedy += " Other temporary files lie beside the output or in TMPDIR, which they must share."
            kind = "store" if files.durable else "temporary store"
            raise TerrafitError(f"The cluster's workers cannot see the {kind} {files.root}. {remedy}")

    def map[Result](
        self, stage: str, task: Callable[..., Result], items: Sequence[Any], *shared: Any, name: str = ""
    ) -> list[Result]:
        """Return `task(item, *shared)` for each of `items`, in order.

        Progress is reported under `stage`. The tasks are labelled `name`, which defaults to `stage`.
        """
        name = name or stage
        if len(batches := self.split_batches(items)) == len(items):
            return self.gather(stage, (self.submit(name, task, item, *shared) for item in items), len(items))
        futures = (self.submit(name, _run_batch, task, batch, *shared) for batch in batches)
        return [result for results in self.gather(stage, futures, len(batches)) for result in results]

    def remove_files(self, files: Files, names: Sequence[str], point_count: int) -> None:
        """Delete `names`, which contain `point_count` points, from `files`.

        Large deletions run on the workers.
        """
        if len(names) <= SMALL_ITEMS_PER_TASK and point_count <= POINTS_PER_REMOVAL:
            _remove_files(names, files)
            return
        task_count = max(math.ceil(len(names) / SMALL_ITEMS_PER_TASK), min(self.thread_count, len(names)))
        self.map("free", _remove_files, [names[first::task_count] for first in range(task_count)], files)

    def split_batches[Item](self, items: Sequence[Item]) -> list[list[Item]]:
        """Split `items` into consecutive batches, one for each task."""
        size = min(len(items) // (MIN_TASKS_PER_THREAD * self.thread_count), MAX_ITEMS_PER_TASK) or 1
        return [list(items[start : start + size]) for start in range(0, len(items), size)]

    def gather(
        self, stage: str, futures: Iterable[Future], total: int, tile_indices: TileIndices = ()
    ) -> list[Any]:
        """Return the results of the `total` `futures` in order. `stage` and `tile_indices` go to `stream`."""
        results = dict(self.stream(stage, futures, total, tile_indices))
        return [results[index] for index in range(total)]

    def stream(
        self, stage: str, futures: Iterable[Future], total: int, tile_indices: TileIndices = ()
    ) -> Iterator[tuple[int, Any]]:
        """Yield the index and result of each of the `total` `futures`, in order of completion.

        `futures` is consumed only as earlier tasks finish, so a generator that submits them bounds memory
        use. Progress is reported under `stage`, and the dashboard maps the tasks' `tile_indices`.
        """
        if not total:
            return iter(())
        finished = self._stream(iter(futures))
        if tile_indices and self.progress is not SILENT:
            self.progress.status.tile_map = TileMap(get_step(stage).title, tile_indices)
            finished = _mark_finished_tiles(self.progress.status.tile_map, finished)
        return self.progress.track(stage, finished, total)


def _run_batch[Result](task: Callable[..., Result], items: list[Any], *shared: Any) -> list[Result]:
    return [task(item, *shared) for item in items]


def _remove_files(names: Sequence[str], files: Files) -> None:
    for name in names:
        files.remove(name)


def _mark_finished_tiles(
    tile_map: TileMap, finished: Generator[tuple[int, Any]]
) -> Generator[tuple[int, Any]]:
    with closing(finished):
        for index, result in finished:
            tile_map.mark_done(index)
            yield index, result


def _has_default_client() -> bool:
    """Return whether the caller has a default Dask client, without importing Dask."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.default_client() is not None
    return False
