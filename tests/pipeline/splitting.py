"""Force a fit to split its tiles into blocks, and record the splits."""

from concurrent.futures import Future

from pipeline.runtime import budget
from pipeline.runtime.local_engines import ThreadEngine
from pipeline.surface.lattice import levels


def split_tiles(monkeypatch, points_per_block):
    """Force splitting. Return a list that receives the number of assemble tasks of each split tile."""
    block_counts, submit = [], ThreadEngine.submit

    def count_and_submit(self, name, task, *arguments, **options):
        if name == "solve":
            block_counts.append(sum(isinstance(argument, Future) for argument in arguments))
        return submit(self, name, task, *arguments, **options)

    monkeypatch.setattr(ThreadEngine, "submit", count_and_submit)
    # A tile is never split into more blocks than there are threads.
    monkeypatch.setattr(budget, "count_cores", lambda: 3)
    monkeypatch.setattr(levels, "POINTS_PER_BLOCK", points_per_block)
    monkeypatch.setattr(levels, "MIN_THREAD_FRACTION", 0)
    return block_counts
