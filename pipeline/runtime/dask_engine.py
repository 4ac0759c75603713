"""An engine that runs tasks on a Dask cluster."""

import os
import time
import uuid
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import Any, override

from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, KilledWorker

from pipeline.paths.outputs import Output
from pipeline.runtime.cluster import connect
from pipeline.runtime.dashboard import POLL_SECONDS, RESPONSE_TIMEOUT_SECONDS
from pipeline.runtime.engine import TASKS_PER_THREAD, Engine
from pipeline.runtime.progress import SILENT, Progress
from pipeline.settings import Settings
from terrafit_support.process_settings import hold_setting

# The timeout for running tasks after a signal, which may have stopped the workers. A heuristic: as long as a
# user will wait after Ctrl-C.
SIGNAL_TIMEOUT_SECONDS = 3.0


class DaskEngine(Engine):
    """Runs tasks on the workers of a Dask client."""

    def __init__(self, client: Client, progress: Progress) -> None:
        super().__init__(progress)
        self.client = client
        scheduler: Any = client.scheduler
        self.is_in_process = scheduler.address.startswith("inproc://")
        self._count_threads()

    @classmethod
    @contextmanager
    def open_cluster(cls, settings: Settings, progress: Progress) -> Iterator[DaskEngine]:
        """Yield an engine on the cluster in `settings`. Raise ConnectionError if the cluster is lost."""
        progress = Progress() if progress is SILENT else progress  # The dashboard still shows the status.
        with connect(settings, progress) as client:
            try:
                yield cls(client, progress)
            except KilledWorker as error:
                raise ConnectionError(
                    f"Several workers in turn died in the task {error.task}, most likely for lack of memory. "
                    "Give them more, then run the same command to resume."
                ) from None
            except CancelledError:
                raise ConnectionError(
                    "The Dask scheduler was lost, or cancelled the job. Run the same command to resume."
                ) from None

    @override
    def submit(self, name: str, task: Callable[..., Any], *arguments: Any, priority: int = 0) -> Future[Any]:
        """Start one task, which the dashboard shows under `name`."""
        with _allow_large_graphs():
            return self.client.submit(task, *arguments, key=f"{name}-{uuid.uuid4().hex}", priority=priority)

    @override
    def submit_data(self, name: str, task: Callable[..., Any], data: Any, *arguments: Any) -> Future[Any]:
        """Start a task on a large value that is in the caller's memory."""
        if self.is_in_process:
            return self.submit(name, task, self.client.scatter(data, hash=False), *arguments)
        # Scattered data would be lost with its worker, whereas the scheduler retains a task's arguments.
        return self.submit(name, task, data, *arguments)

    @override
    def submit_lazy(
        self, name: str, task: Callable[..., Any], chunks: Sequence[Any], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[Future[Any]]:
        """Submit all `chunks` in one graph, so that shared dependencies are computed once."""
        layers = {id(layer): layer for chunk in chunks for layer in chunk.dask.layers.values()}
        graph = {key: node for layer in layers.values() for key, node in layer.items()}
        token = uuid.uuid4().hex
        keys = [(f"{name}-{token}", index) for index in range(len(chunks))]
        for key, chunk, chunk_arguments in zip(keys, chunks, arguments, strict=True):
            graph[key] = Task(key, task, TaskRef(chunk.key), *chunk_arguments)
        with _allow_large_graphs():
            # Dask would name a plain dict by hashing every task, which doubles the time to send it.
            futures = self.client.get(HighLevelGraph({token: graph}, {token: set()}), keys, sync=False)[::-1]
        try:
            while futures:
                yield futures.pop()
        finally:
            for future in futures:
                future.release()

    @override
    def can_workers_access(self, directory: Output) -> bool:
        """Check `directory` on every worker. Ignore unresponsive workers, whose tasks are reassigned."""
        if self.is_in_process or not isinstance(directory, Path):
            return True
        return all(self.client.run(os.path.isdir, str(directory), on_error="ignore").values())

    @override
    def _stream(self, futures: Iterator[Future[Any]]) -> Generator[tuple[int, Any]]:
        running: dict[Future[Any], int] = {}
        # Dask's `as_completed` can miss a task that ends just as it begins to wait, and sleep for 0.1 s.
        completed: SimpleQueue[Future[Any]] = SimpleQueue()
        pending, timeout = enumerate(futures), SIGNAL_TIMEOUT_SECONDS

        def submit_pending() -> None:
            if not self.is_in_process and time.monotonic() > self._last_count_time + POLL_SECONDS:
                self._count_threads()
            for index, future in islice(pending, max(TASKS_PER_THREAD * self.thread_count - len(running), 0)):
                running[future] = index
                future.add_done_callback(completed.put)

        try:
            submit_pending()
            # A busy client finds many results ready, and fetches them in one request.
            while running:
                batch = [completed.get(), *(completed.get() for _ in range(completed.qsize()))]
                results = self.client.gather(batch)
                indices = [running.pop(future) for future in batch]
                for future in batch:
                    future.release()
                submit_pending()
                yield from zip(indices, results, strict=True)
        except Exception:
            timeout = RESPONSE_TIMEOUT_SECONDS
            raise
        finally:
            getattr(futures, "close", tuple)()
            # A task cannot be stopped, and must not write into a store that is being cleaned up.
            deadline = time.monotonic() + timeout
            while self.client.status == "running" and time.monotonic() < deadline:
                if all(future.done() for future in running):
                    break
                time.sleep(0.01)

    def _count_threads(self) -> None:
        """Refresh `thread_count`, which limits the tasks in flight, as workers join and leave."""
        self.thread_count, self._last_count_time = (
            max(sum(self.client.nthreads().values()), 1),
            time.monotonic(),
        )


def _allow_large_graphs() -> AbstractContextManager[None]:
    """Hide Dask's warning about large graphs, which are sent on purpose here."""

    @contextmanager
    def ignore_warning() -> Iterator[None]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            yield

    return hold_setting("large graph warning", ignore_warning)
