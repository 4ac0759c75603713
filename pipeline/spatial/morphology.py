"""Morphology: of any values by a square, and of 2-D masks by a disc.

`scipy.ndimage` does not skip NaN, is several times slower for squares, and takes time in proportion to a
disc's area. Here a square's cost grows with the logarithm of its radius, and masks have 64 cells in a word.
"""

import math

import numpy as np

from terrafit_support.jit import exact_kernel


def dilate_square(values: np.ndarray, radius: int = 1, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    """Return the maximum of `values` within `radius` cells along each of `axes`.

    `values` may be a mask. NaN and cells beyond the array are skipped.
    """
    return _filter_square(values, radius, axes, is_maximum=True)


def erode_square(values: np.ndarray, radius: int = 1, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    """Return the minimum of `values` within `radius` cells along each of `axes`, as in `dilate_square`."""
    return _filter_square(values, radius, axes, is_maximum=False)


def open_square(values: np.ndarray, radius: int = 1, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    """Return `values` without the peaks that are narrower than 2 `radius` + 1 cells along any of `axes`."""
    return dilate_square(erode_square(values, radius, axes), radius, axes)


def close_square(values: np.ndarray, radius: int = 1) -> np.ndarray:
    """Return `values` without the pits that are narrower than 2 `radius` + 1 cells."""
    return erode_square(dilate_square(values, radius), radius)


def _filter_square(values: np.ndarray, radius: int, axes: tuple[int, ...], *, is_maximum: bool) -> np.ndarray:
    """Combine shifted copies along each axis in turn, doubling the radius that is covered at each step."""
    output = np.array(values, order="C")
    scratch = np.empty_like(output)
    for axis in axes:
        stride, covered = math.prod(values.shape[axis + 1 :]), 0
        shape = math.prod(values.shape[:axis]), values.shape[axis] * stride
        while covered < min(radius, values.shape[axis] - 1):
            # A longer step would skip cells beside the array's edge.
            step = min(covered + 1, radius - covered)
            _combine_shifted(output.reshape(shape), step * stride, is_maximum, scratch.reshape(shape))
            output, scratch, covered = scratch, output, covered + step
    return output


@exact_kernel
def _combine_shifted(lines: np.ndarray, shift: int, is_maximum: bool, output: np.ndarray) -> None:  # noqa: FBT001
    """Set each element of `output` to the extreme of `lines` there and `shift` to either side in its row."""
    for row in range(len(lines)):
        line, result = lines[row], output[row]
        later, later_result = line[shift:], result[shift:]
        for index in range(len(line)):
            result[index] = line[index]
        for index in range(len(later)):
            result[index] = _select_extreme(line[index], later[index], is_maximum)
        for index in range(len(later)):
            later_result[index] = _select_extreme(later_result[index], line[index], is_maximum)


@exact_kernel
def _select_extreme(first: float, second: float, is_maximum: bool) -> float:  # noqa: FBT001
    """Return the greater or the lesser value, which is NaN only if both are."""
    keeps_first = first > second if is_maximum else first < second
    return first if keeps_first | (second != second) else second


def close_gaps(occupied: np.ndarray, radius: float, stretch: float = 1.0) -> np.ndarray:
    """Fill the gaps in a 2-D mask that are too narrow to hold a disc, and return the new mask.

    The disc's radius is `radius` rows and `stretch * radius` columns.
    Cells within two radii of the array's edge are correct only if the data ends there.
    """
    half_widths = make_disc(radius, stretch)
    return ~dilate(~dilate(occupied, half_widths), half_widths)


def make_disc(radius: float, stretch: float = 1.0) -> np.ndarray:
    """Return a disc's half-width in columns at 0, 1, 2, ... rows from its centre, for `dilate`."""
    return (stretch * np.sqrt(radius**2 - np.arange(int(radius) + 1) ** 2)).astype(np.int32)


def dilate(cells: np.ndarray, half_widths: np.ndarray) -> np.ndarray:
    """Dilate a 2-D mask by a symmetric shape whose half-width, n rows from its centre, is half_widths[n].

    The half-widths must not grow with n.
    """
    rows, columns = cells.shape
    # A word of zeros comes before each row, and a row of them after the last.
    words, out = np.zeros((2, rows + 1, (columns + 63) // 64 + 1), "<u8")
    words[:-1, 1:].view(np.uint8)[:, : (columns + 7) // 8] = np.packbits(cells, 1, "little")
    _dilate(words.ravel(), words.shape[1], np.minimum(half_widths[:rows], columns), out.ravel())
    return np.unpackbits(out[:-1, 1:].view(np.uint8), 1, columns, "little").view(bool)


@exact_kernel
def _dilate(words: np.ndarray, width: int, half_widths: np.ndarray, out: np.ndarray) -> None:
    """Widen the rows step by step, from the shape's top to its middle, and add them at each height."""
    wider, radius = np.zeros_like(words), 0
    for dy in range(len(half_widths) - 1, -1, -1):
        while radius < half_widths[dy]:
            # A longer step would leave gaps beside the mask's edge.
            step = min(half_widths[dy] - radius, radius + 1, 63)
            near, far = np.uint64(step), np.uint64(64 - step)
            current, following, target = words[1:], words[2:], wider[1:]
            for index in range(len(following)):
                target[index] = (
                    current[index]
                    | current[index] << near
                    | current[index] >> near
                    | words[index] >> far
                    | following[index] << far
                )
            for index in range(0, len(words), width):
                wider[index] = 0
            words, wider, radius = wider, words, radius + step
        above, out_above = words[dy * width :], out[dy * width :]
        for index in range(len(above)):
            out[index] |= above[index]
        for index in range(len(above)):
            out_above[index] |= words[index]
