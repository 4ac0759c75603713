"""Estimates of the memory and disk that a job needs.

A task's memory is bounded by --chunk-size and --tile-size, so a job meets its budget by running fewer tasks.
The sizes here are measured peaks, rounded up: see benchmarks/scale.py.
"""

from pipeline.errors import TerrafitError
from pipeline.settings import Settings
from pipeline.store.files import Files
from terrafit_support.resources import count_cores, get_memory_limit

# These set how many tasks run at once, and when a job is refused for lack of memory.
PROCESS_BYTES = 550_000_000  # An idle process: libraries, compiled kernels and caches.
READ_BYTES_PER_POINT = 130  # A read task, for each point of its chunk.
SOLVE_BYTES_PER_CENTRE = 1100  # A solve task, for each centre of its tile and halo.
HALO_CENTRES = 72  # The combined width of the halos on both sides of a tile.
# These set when a job is refused for lack of disk. A centre stores a coefficient, with its share of halos
# and cell means. A raster cell is on disk twice while its compressed chunks are put in order.
FIT_BYTES_PER_CENTRE, RASTER_BYTES_PER_CELL = 13, 9


def estimate_task_memory(settings: Settings) -> int:
    """Return the peak memory in bytes of the largest task under `settings`."""
    # Gridding needs as much memory as solving a tile of 512 centres a side.
    centre_count = (max(settings.tile_size, 512) + HALO_CENTRES) ** 2
    return max(READ_BYTES_PER_POINT * settings.chunk_size, SOLVE_BYTES_PER_CENTRE * centre_count)


def estimate_local_memory(settings: Settings, thread_count: int) -> int:
    """Return the peak memory in bytes of a local job with `settings` and `thread_count` concurrent tasks."""
    return PROCESS_BYTES * (1 + (settings.workers or 0)) + thread_count * estimate_task_memory(settings)


def select_thread_count(settings: Settings) -> int:
    """Return the number of tasks that can run concurrently on this machine under `settings`.

    Raise TerrafitError if even the minimum exceeds --memory.
    """
    budget, min_thread_count = get_memory_budget(settings), settings.workers or 1
    if (min_bytes := estimate_local_memory(settings, min_thread_count)) > budget:
        remedy = "fewer --workers" if settings.workers else "a smaller --chunk-size or --tile-size"
        if budget == settings.memory:
            raise TerrafitError(
                f"This job needs {format_bytes(min_bytes)} of memory, and --memory is "
                f"{format_bytes(budget)}. Allow more, or give {remedy}."
            )
        # The limit is not the user's, and a small job needs far less than the estimate.
        return min_thread_count
    return settings.workers or min(
        count_cores(), 1 + int((budget - min_bytes) // estimate_task_memory(settings))
    )


def compute_spare_memory(settings: Settings) -> float:
    """Return the bytes of the memory budget in `settings` that a local job's tasks leave unused."""
    return max(
        get_memory_budget(settings) - estimate_local_memory(settings, select_thread_count(settings)), 0
    )


def get_memory_budget(settings: Settings) -> float:
    """Return the bytes that a local job may use: the machine's limit, or the --memory of `settings`."""
    return min(get_memory_limit(), settings.memory or float("inf"))


def estimate_fit_disk(centre_count: float) -> float:
    """Return the bytes that a fit with `centre_count` centres occupies in the store."""
    return FIT_BYTES_PER_CENTRE * centre_count


def check_disk_space(files: Files, required_bytes: float, purpose: str) -> None:
    """Raise TerrafitError, naming `purpose`, if `files` has less than `required_bytes` free."""
    if required_bytes > (free_bytes := files.get_free_bytes()):
        raise TerrafitError(
            f"{purpose} needs {format_bytes(required_bytes)} of disk at {files.root}, and "
            f"{format_bytes(free_bytes)} is free. Make room, or put the store on another disk."
        )


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in GB or MB for a message."""
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.3g} MB"
