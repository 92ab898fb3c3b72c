"""A compiled parser for rows of plain decimals, several times as fast as np.loadtxt."""

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Bytes, Floats, kernel, leaf

_TAB, _NEWLINE, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _UPPER_E = b"\t\n +-.09eE"

_MAX_EXPONENT = 80
_POWERS_OF_TEN = np.array([float(f"1e{exponent}") for exponent in range(-_MAX_EXPONENT, _MAX_EXPONENT + 1)])
_FULL = 10**17  # one more digit still fits in an int64; later ones cannot move a float64
_ERROR_BOUND = 1e-15  # relative, for the few float64 roundings on the way to a value


def parse_rows(rows: list[bytes], width: int) -> tuple[Floats, list[int]]:
    """Return the rows as float32 vectors, and the indexes of those left for the caller to fill in.

    Left are the rows that are not `width` decimals between blanks, and rare ones that are hard to round.
    """
    vectors = np.empty((len(rows), width), np.float32)
    parsed = np.empty(len(rows), np.bool_)
    _parse_lines(np.frombuffer(b"\n".join([*rows, b""]), np.uint8), vectors, parsed)
    return vectors, np.flatnonzero(~parsed).tolist()


@kernel
def _parse_lines(text: Bytes, vectors: Floats, parsed: NDArray[np.bool_]) -> None:
    """`text` holds len(vectors) lines, each closed by a newline, which is what stops every scan."""
    at = 0
    for row in range(len(vectors)):
        sure = True
        for column in range(vectors.shape[1]):
            while text[at] == _SPACE or text[at] == _TAB:
                at += 1
            at, value, sure = _parse_decimal(text, at)
            if not sure:
                break
            vectors[row, column] = value
        parsed[row] = sure and text[at] == _NEWLINE
        while text[at] != _NEWLINE:
            at += 1
        at += 1


@leaf
def _parse_decimal(text: Bytes, at: int) -> tuple[int, np.float32, bool]:
    """Return where the field ends, its value, and whether that is surely the nearest float32."""
    at, sign = _parse_sign(text, at)
    start = at
    at, mantissa, exponent = _parse_digits(text, at, 0)
    digits = at - start
    if text[at] == _POINT:
        start = at + 1
        at, mantissa, dropped = _parse_digits(text, start, mantissa)
        digits += at - start
        exponent -= at - start - dropped
    if text[at] == _LOWER_E or text[at] == _UPPER_E:
        start, exponent_sign = _parse_sign(text, at + 1)
        at, written, _ = _parse_digits(text, start, 0)
        digits = min(digits, at - start)
        exponent += exponent_sign * written
    ends_cleanly = text[at] == _SPACE or text[at] == _TAB or text[at] == _NEWLINE
    if digits == 0 or not ends_cleanly or abs(exponent) > _MAX_EXPONENT:
        return at, np.float32(0), False
    value = sign * mantissa * _POWERS_OF_TEN[exponent + _MAX_EXPONENT]
    low, high = np.float32(value * (1 - _ERROR_BOUND)), np.float32(value * (1 + _ERROR_BOUND))
    return at, low, low == high


@leaf
def _parse_sign(text: Bytes, at: int) -> tuple[int, int]:
    negative = text[at] == _MINUS
    return at + (negative | (text[at] == _PLUS)), 1 - 2 * negative  # no branch: signs are a coin toss


@leaf
def _parse_digits(text: Bytes, at: int, number: int) -> tuple[int, int, int]:
    """Append digits to a number. Return where they end, the number, and how many did not fit."""
    dropped = 0
    while _ZERO <= text[at] <= _NINE:
        if number < _FULL:
            number = 10 * number + (text[at] - _ZERO)
        else:
            dropped += 1
        at += 1
    return at, number, dropped
