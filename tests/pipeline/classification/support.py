"""Helpers that run the `classify` command and check its output."""

import laspy
from numpy.testing import assert_array_equal

from tests.pipeline.support import invoke_cli, run_cli


def run_classify(source, *flags, name="out.laz"):
    run_cli("classify", source, "-o", source.with_name(name), "--overwrite", *flags)
    return laspy.read(source.with_name(name))


def get_classify_error(*arguments):
    result = invoke_cli("classify", *arguments)
    assert result.exit_code == 1
    return result.stderr


def assert_equal_except_classes(actual, expected):
    for name in set(expected.point_format.dimension_names) - {"classification"}:
        assert_array_equal(actual[name], expected[name], name)
    assert actual.header.parse_crs() == expected.header.parse_crs()
