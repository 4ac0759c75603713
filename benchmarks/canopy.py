"""Compare the layer chm with the height of each cell's highest return. See docs/ground.md."""

import argparse

import laspy
import numpy as np
from scipy.ndimage import maximum_filter

import terrafit


def compare_heights(path, resolution):
    """Return the 95th percentiles of chm and of the highest returns' heights, over the occupied cells.

    Also return the fraction of treetops whose chm is over 2 m low. A treetop is the highest cell of 5 by 5.
    `path` is a LAS or LAZ file, and `resolution` is the cell size.
    """
    grid = terrafit.fit(path, resolution=resolution).to_xarray()[["elevation", "chm"]].compute()
    x, y, z = laspy.read(path).xyz.T
    cells = np.array([grid.y.values[0] - y, x - grid.x.values[0]]) / resolution + 0.5
    is_inside = ((cells >= 0) & (cells < np.reshape(grid.chm.shape, (2, 1)))).all(axis=0)
    highest = np.full(grid.chm.shape, np.nan)
    np.fmax.at(highest, tuple(cells[:, is_inside].astype(int)), z[is_inside])
    return_heights = highest - grid.elevation.values
    is_treetop = (return_heights > 5) & (return_heights == maximum_filter(np.nan_to_num(return_heights), 5))
    return *(
        np.percentile(heights[~np.isnan(return_heights)], 95) for heights in (grid.chm.values, return_heights)
    ), np.mean((return_heights - grid.chm.values)[is_treetop] > 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="a LAS or LAZ file")
    parser.add_argument("--resolution", type=float, default=0.5)
    arguments = parser.parse_args()
    chm, highest_return, low_fraction = compare_heights(arguments.file, arguments.resolution)
    print(
        f"95th percentile: chm {chm:.2f}, highest returns {highest_return:.2f}, "
        f"{chm / highest_return - 1:+.1%}. Treetops over 2 m low: {low_fraction:.1%}"
    )
