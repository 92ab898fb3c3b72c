"""How far Postgres's score of a row can be from the kernels'. Every proof that a hint is complete rests on this.

Let u = 2**-24, and let x and y have n numbers. In float32, with the additions in any order, x . y is off by at most
n u |x| |y|, up to terms in (n u)**2 (Higham, Accuracy and Stability of Numerical Algorithms, section 3.1).

- Postgres's cosine has that error in its numerator. Each squared length is off by a factor of at most 1 + n u, and so
  is the root of their product. The quotient is therefore off by at most 2 n u.
- The kernels add n u, for their own product of the two unit vectors.
- 64 u covers the rest: scaling to unit vectors, the terms in (n u)**2 up to 4,096 numbers, the cast to `real`, and the
  17 u by which `weproxy.options` lets a guessed vector differ.

An inner product has no lengths, so the same bound holds for it relative to |x| |y|. Both sides compute L2 from the
differences, so there it holds relative to the distance. To that comes STORING |y|, as a row is stored as a unit vector
and a length, and UNDERFLOW.
"""

from weproxy.errors import unsupported

_UNIT, _HALF_UNIT = 2.0**-24, 2.0**-11
_SMALLEST_HALF, _LARGEST_HALF = 2.0**-24, 65504
_LARGEST_USEFUL = 0.01

STORING, UNDERFLOW = 4 * _UNIT, 1e-17


def rounding(width: int) -> float:
    return (3 * width + 64) * _UNIT


def casting_to_halfvec(width: int, shortest: float, longest: float) -> float:
    """What it adds to that, for rows of these lengths. Postgres's cast moves each by a share of its length."""
    error = 3 * (_HALF_UNIT + width**0.5 * _SMALLEST_HALF / shortest)
    if longest > _LARGEST_HALF or error > _LARGEST_USEFUL:
        raise unsupported("halfvec cannot hold the vectors of its column well")
    return float(error)
