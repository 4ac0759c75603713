"""Disable each heuristic rule in rules.toml in turn, and report what changes. See docs/contributing.md.

A rule is measured by the scorecard's hold-out errors, by an audit of real files against their supplied
ground, and by its tests. This module is also the pytest plugin that disables a rule in those tests.
"""

import argparse
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
import tomllib
import warnings
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from unittest import mock

import laspy
import numpy as np
import rasterio
from scipy import ndimage

import terrafit
from benchmarks.scorecard import load_case

RULES = {
    rule["name"]: rule for rule in tomllib.loads(Path(__file__).with_name("rules.toml").read_text())["rule"]
}
CACHE_TYPE = type(functools.cache(len))
RULE_VARIABLE = "TERRAFIT_DISABLED_RULE"
SCORECARD_CASES = [
    "baja.csv.gz",
    *(
        f"{site}.laz{kind}"
        for site in ("autzen", "hexbin", "ign_0292", "topography")
        for kind in ("", ":voids", ":wide")
    ),
]
AUDIT_SITES = ["fr_0726_bridge", "fr_0792_town", "fr_0897_hills", "fr_corsica_cliff", "nl_43fn1", "nl_sluice"]
# The audit counts points and cells that are further off than this, in height units.
AUDIT_TOLERANCE = 0.5


def disable_rule(rule):
    """Return a patcher that turns `rule` off in its parameter object, or in its module's constants."""
    values = {
        name: tuple(value) if isinstance(value, list) else value for name, value in rule["disabled"].items()
    }
    if isinstance(parameters := resolve_name(rule["parameters"]), ModuleType):
        return mock.patch.multiple(parameters, **values)
    return mock.patch(rule["parameters"], parameters._replace(**values))


def pytest_configure(config):
    """Disable the rule that RULE_VARIABLE names, for the whole test session."""
    patcher = disable_rule(RULES[os.environ[RULE_VARIABLE]])
    patcher.start()
    config.add_cleanup(patcher.stop)


def find_failing_test(rule, tests):
    """Return the first of `tests` that fails without `rule`, or None."""
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.ablation", "-x", "-q", "--tb=no", *tests]
    result = subprocess.run(
        command, env=os.environ | {RULE_VARIABLE: rule["name"]}, capture_output=True, text=True
    )
    if result.returncode not in (0, 1):
        raise RuntimeError(
            f"pytest did not run the tests of {rule['name']!r}: {result.stdout}{result.stderr}"
        )
    failures = [
        line.split()[1] for line in result.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))
    ]
    return failures[0] if failures else None


def compute_holdout_rmse(points, check_points):
    x, y, z = check_points.T
    errors = terrafit.fit(points, classify="never").predict(x, y, max_gap=np.inf) - z
    return float(np.sqrt(np.nanmean(errors**2)))


def count_overshoot_cells(heights, cells, point_heights):
    """Count the cells outside the range of the ground points within four times their distance to one."""
    minima, maxima = np.full(heights.shape, np.inf), np.full(heights.shape, -np.inf)
    np.minimum.at(minima, cells, point_heights)
    np.maximum.at(maxima, cells, point_heights)
    distances, overshoots = ndimage.distance_transform_edt(np.isinf(minima)), np.zeros(heights.shape)
    for radius in 2 ** np.arange(9, 1, -1):
        low = ndimage.minimum_filter(minima, 2 * radius + 1)
        high = ndimage.maximum_filter(maxima, 2 * radius + 1)
        overshoots = np.where(4 * distances <= radius, np.maximum(heights - high, low - heights), overshoots)
    return int(np.sum(overshoots > AUDIT_TOLERANCE))


def audit_file(path):
    """Return the counts of empty cells, of ground points far from the raster and of overshooting cells."""
    with tempfile.TemporaryDirectory() as directory:
        output = terrafit.fit(path).write(Path(directory, "dem.tif"))
        with rasterio.open(output) as raster:
            heights, transform = raster.read(1), raster.transform
    cloud = laspy.read(path)
    x, y, z = cloud.xyz[np.isin(cloud.classification, (2, 9))].T
    columns, rows = ~transform * (x, y)
    residuals = ndimage.map_coordinates(heights, [rows - 0.5, columns - 0.5], order=1, cval=np.nan) - z
    cells = tuple(
        np.clip(axis.astype(int), 0, size - 1)
        for axis, size in zip((rows, columns), heights.shape, strict=True)
    )
    return {
        "empty_cells": int(np.isnan(heights).sum()),
        "far_points": int(np.sum(np.abs(residuals) > AUDIT_TOLERANCE)),
        "overshoot_cells": count_overshoot_cells(heights, cells, z),
    }


def measure_real_files(cases, audit_paths):
    """Return each case's RMSE, and each audited file's counts."""
    # A cached result would hide a change of parameters.
    for value in gc.get_objects():
        if type(value) is CACHE_TYPE and value.__module__.startswith("pipeline."):
            value.cache_clear()
    return [compute_holdout_rmse(*case[:2]) for case in cases], list(map(audit_file, audit_paths))


def compare_measurements(measured, baseline):
    """Return the RMSE ratios and the changes in the audit's counts. Over 1 or 0 means that the rule helps."""
    ratios = np.divide(measured[0], baseline[0])
    changes = {
        name: sum(new[name] - old[name] for new, old in zip(measured[1], baseline[1], strict=True))
        for name in baseline[1][0]
    }
    return {
        "mean_ratio": round(np.exp(np.log(ratios).mean()), 4),
        "max_ratio": round(ratios.max(), 4),
        **changes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of public data")
    parser.add_argument("prefixes", nargs="*", default=[""], help="run only the rules whose names start so")
    parser.add_argument("--tests", nargs="*", help="run these tests in place of each rule's own")
    parser.add_argument("--only-tests", action="store_true", help="skip the scorecard and the audit")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", terrafit.TerrafitNotice)
    if not arguments.only_tests:
        cases = [load_case(str(arguments.data / "terrain" / name), 0) for name in SCORECARD_CASES]
        audit_paths = [arguments.data / "corpus" / f"{site}.laz" for site in AUDIT_SITES]
        baseline = measure_real_files(cases, audit_paths)
    for name, rule in RULES.items():
        if not name.startswith(tuple(arguments.prefixes)):
            continue
        tests = rule["tests"] if arguments.tests is None else arguments.tests
        row = {"rule": name, "failing_test": find_failing_test(rule, tests) if tests else None}
        if not arguments.only_tests:
            with disable_rule(rule):
                row |= compare_measurements(measure_real_files(cases, audit_paths), baseline)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
