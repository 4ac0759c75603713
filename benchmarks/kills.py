"""Kill commands at random times, or fill a small disk, and check each resulting store."""

import argparse
import re
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tests.pipeline.crashes import CrashScenarios, kill_after_fraction
from tests.pipeline.support import invoke_cli


def make_disk_full_interruption(free_fraction):
    """Return an interruption that runs a command with only `free_fraction` of 700 kB free on the disk."""

    def run_with_full_disk(arguments, _):
        filler = arguments[1].with_name("filler")
        filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free - int(free_fraction * 700_000)))
        result = invoke_cli(*arguments)
        filler.unlink()
        assert result.exit_code == 0 or re.search("No space left|Make room", result.stderr), result.output
        return result.exit_code != 0

    return run_with_full_disk


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--disk", type=Path, help="an empty file system of about 50 MB to fill, instead of killing"
    )
    arguments = parser.parse_args()
    rng, outcomes = np.random.default_rng(arguments.seed), Counter()
    with tempfile.TemporaryDirectory(dir=arguments.disk) as directory:
        scenarios = CrashScenarios(Path(directory))
        while outcomes.total() < arguments.count:
            step_index = outcomes.total() % len(scenarios.steps)
            interruption = (
                make_disk_full_interruption(rng.random() ** 2)
                if arguments.disk
                else kill_after_fraction(1.5 * rng.random())
            )
            if state := scenarios.interrupt(step_index, interruption):
                outcomes[scenarios.steps[step_index][0][0], state] += 1
    for (command, state), outcome_count in sorted(outcomes.items()):
        print(f"{command}: the {state} state {outcome_count} times, and the command then succeeded")
