"""Parsing of the descriptions of a check point's land cover."""

import numpy as np
import pytest

from pipeline.products.validation.check_points import OPEN, UNKNOWN, VEGETATED, parse_cover_column

EXAMPLES = {
    OPEN: [
        "non-forest",
        "Nonforested",
        "no trees",
        "not wooded",
        "unforested",
        "treeless",
        "tree-free",
        "no trees or brush",
        "not under canopy",
        "road, clear of trees",
        "no tall grass",
        "non-vegetated",
        "NVA (near trees)",
        "short grass",
    ],
    VEGETATED: [
        "forest",
        "forest, no brush",
        "no trees, tall grass",
        "non-woody vegetation",
        "No. 5 forest",
        "north woods",
        "under trees",
        "forest free of weeds",
    ],
    UNKNOWN: ["not open", "non-urban", "unpaved", "41"],
}


@pytest.mark.parametrize(
    ("value", "expected"), [(value, cover) for cover, values in EXAMPLES.items() for value in values]
)
def test_description_is_parsed_to_cover_class(value, expected):
    assert parse_cover_column("cover", np.array([value], object)).tolist() == [expected]
