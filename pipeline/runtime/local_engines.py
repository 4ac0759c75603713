"""The engines that need no Dask: one runs tasks in the calling thread, and one on a pool of threads."""

from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager
from itertools import islice
from typing import Any, override

lazy from dask.base import compute
lazy from dask.delayed import delayed

from pipeline.runtime.budget import select_thread_count
from pipeline.runtime.engine import TASKS_PER_THREAD, Engine, Future
from pipeline.runtime.process import shorten_switch_interval
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from terrafit_support.process_settings import limit_blas_threads


class InlineEngine(Engine):
    """Runs each task in the calling thread when it is submitted. A task's future is its result."""

    def __init__(self, progress: Progress = SILENT) -> None:
        super().__init__(progress)

    @override
    def submit(self, name: str, task: Callable[..., Any], *arguments: Any, priority: int = 0) -> Future:
        return task(*arguments)

    @override
    def submit_lazy(
        self, name: str, task: Callable[..., Any], chunks: Sequence[Any], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[Future]:
        def call(chunk: Any, index: int) -> Any:
            # Keep the arguments out of the graph, where Dask would traverse and rebuild them.
            return task(chunk, *arguments[index])

        calls = [delayed(call)(chunk, index) for index, chunk in enumerate(chunks)]
        yield from compute(*calls, scheduler="synchronous")

    @override
    def _stream(self, futures: Iterator[Future]) -> Generator[tuple[int, Any]]:
        yield from enumerate(futures)


class ThreadEngine(Engine):
    """Starts tasks in order of submission, so a task can wait for its future arguments without deadlock."""

    def __init__(self, pool: futures.ThreadPoolExecutor, progress: Progress, thread_count: int) -> None:
        super().__init__(progress, thread_count)
        self._pool = pool

    @classmethod
    @contextmanager
    def open_pool(cls, settings: Settings, progress: Progress) -> Iterator[ThreadEngine]:
        """Yield an engine with as many threads as the cores and the memory budget in `settings` allow."""
        thread_count = select_thread_count(settings)
        with (
            shorten_switch_interval(),
            limit_blas_threads(),
            futures.ThreadPoolExecutor(thread_count, "terrafit") as pool,
        ):
            yield cls(pool, progress, thread_count)

    @override
    def submit(self, name: str, task: Callable[..., Any], *arguments: Any, priority: int = 0) -> Future:
        return self._pool.submit(_call_with_results, task, arguments)

    @override
    def submit_lazy(
        self, name: str, task: Callable[..., Any], chunks: Sequence[Any], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[Future]:
        for result in InlineEngine().submit_lazy(name, task, chunks, arguments):
            (future := futures.Future[Any]()).set_result(result)
            yield future

    @override
    def _stream(self, submitted: Iterator[Future]) -> Generator[tuple[int, Any]]:
        pending = ((future, index) for index, future in enumerate(submitted))
        running = dict(islice(pending, TASKS_PER_THREAD * self.thread_count))
        try:
            while running:
                for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                    index, result = running.pop(future), future.result()
                    running.update(islice(pending, 1))
                    yield index, result
        finally:
            # A task cannot be stopped, and must not write into a store that is being cleaned up.
            futures.wait([future for future in running if not future.cancel()])


def _call_with_results(task: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return task(*(value.result() if isinstance(value, futures.Future) else value for value in arguments))
