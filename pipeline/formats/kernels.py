"""Numba kernels that decode the bytes of LAS records and of text, and encode numbers as text."""

import numpy as np

from terrafit_support.jit import exact_kernel

type BitField = tuple[int, int, int]  # The byte index, mask and shift of a field in a LAS record.
# The order of `bit_fields`.
RETURN_NUMBER, RETURN_COUNT, CLASSIFICATION, WITHHELD = range(4)
TAB, LINE_FEED, CARRIAGE_RETURN, SPACE = b"\t\n\r "


@exact_kernel
def unpack_records(
    records: np.ndarray,
    scales: tuple[float, ...],
    offsets: tuple[float, ...],
    bit_fields: tuple[BitField, ...],
    points: np.ndarray,
    returns: np.ndarray,
    classes: np.ndarray,
    withheld: np.ndarray,
) -> None:
    """Decode N LAS `records`, as rows of bytes, in one pass. laspy makes one pass for each field.

    Fill `points` (N, 3), `returns` (N, 2), `classes` (N,) and `withheld` (N,). Every point format starts with
    integer x, y and z, to which `scales` and `offsets` apply. `bit_fields` locates the return number,
    the return count, the class and the withheld flag.
    """
    for row in range(len(records)):
        for axis in range(3):
            integer = np.int64(0)
            for byte in range(4):
                integer |= np.int64(records[row, 4 * axis + byte]) << 8 * byte
            points[row, axis] = np.int32(integer) * scales[axis] + offsets[axis]
        returns[row, 0] = _extract_bits(records, row, bit_fields[RETURN_NUMBER])
        returns[row, 1] = _extract_bits(records, row, bit_fields[RETURN_COUNT])
        classes[row] = _extract_bits(records, row, bit_fields[CLASSIFICATION])
        withheld[row] = _extract_bits(records, row, bit_fields[WITHHELD])


@exact_kernel
def _extract_bits(records: np.ndarray, row: int, bit_field: BitField) -> int:
    byte, mask, shift = bit_field
    return int(records[row, np.uint64(byte)] & mask) >> shift


@exact_kernel
def collapse_whitespace(text: np.ndarray) -> np.ndarray:
    """Return the uint8 array `text` with one space between fields and none at either end of a line."""
    out, size, has_gap, is_mid_line = np.empty(len(text) + 1, np.uint8), 0, False, False
    for byte in text:
        if byte in (SPACE, TAB):
            has_gap = is_mid_line
            continue
        is_mid_line = byte != LINE_FEED and byte != CARRIAGE_RETURN
        if has_gap and is_mid_line:
            out[size] = SPACE
            size += 1
        out[size], has_gap = byte, False
        size += 1
    if not size:
        out[0], size = LINE_FEED, 1
    return out[:size]


@exact_kernel
def format_rows(template: np.ndarray, numbers: np.ndarray, decimals: np.ndarray) -> np.ndarray:
    """Return the bytes `template` for each row of `numbers` (n, k), with those in its k question marks.

    `numbers` are integers, whose last `decimals` (k,) digits follow the point. The text is built from its
    end, as digits are.
    """
    # A 64-bit number has at most 19 digits, besides its sign, its point and any leading zeros.
    row_size = len(template)
    for column in range(len(decimals)):
        row_size += decimals[column] + 21
    text = np.empty(len(numbers) * row_size, np.uint8)
    start, ten = len(text), np.uint64(10)
    for row in range(len(numbers) - 1, -1, -1):
        column = len(decimals)
        for index in range(len(template) - 1, -1, -1):
            if template[index] != ord("?"):
                start -= 1
                text[start] = template[index]
                continue
            column -= 1
            value, digit_count = np.uint64(abs(numbers[row, column])), 0
            while value or digit_count <= decimals[column]:
                if digit_count and digit_count == decimals[column]:
                    start -= 1
                    text[start] = ord(".")
                start, digit_count = start - 1, digit_count + 1
                text[start] = np.uint64(ord("0")) + value % ten
                value //= ten
            if numbers[row, column] < 0:
                start -= 1
                text[start] = ord("-")
    return text[start:]
