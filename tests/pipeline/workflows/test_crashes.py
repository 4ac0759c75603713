"""A killed or failed job leaves the old state or the new state, and can be rerun."""

import errno
import os
from itertools import count

import pytest

from tests.pipeline.crashes import CrashScenarios, kill_at_sync
from tests.pipeline.support import invoke_cli


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    return CrashScenarios(tmp_path_factory.mktemp("crashes"))


@pytest.mark.parametrize(
    ("step_index", "fraction", "expected"),
    [(0, 0.5, "old"), (1, 0.5, "old"), (3, 0.3, "old"), (3, 1, "new"), (4, 0, "old"), (6, 0.8, "old")],
)
def test_sigkill_leaves_old_or_new_state(scenarios, step_index, fraction, expected):
    sync_index = round(fraction * (scenarios.sync_counts[step_index] - 1))
    assert scenarios.interrupt(step_index, kill_at_sync(sync_index)) == expected


@pytest.mark.parametrize(
    ("step_index", "successful_sync_count"), [(0, 9), (1, 20), (2, 18), (4, 2), (6, 25), (7, 1)]
)
def test_full_disk_leaves_old_or_new_state(scenarios, monkeypatch, step_index, successful_sync_count):
    def run_with_full_disk(arguments, _):
        calls, fsync = count(), os.fsync

        def sync_or_fail(descriptor):
            if next(calls) >= successful_sync_count:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", sync_or_fail)
            result = invoke_cli(*arguments)
        assert result.exit_code == 1 and "No space left" in result.stderr

    scenarios.interrupt(step_index, run_with_full_disk)
