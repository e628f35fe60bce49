"""Rounding noise: a pure function of (seed, tensor, step, element index) and of the element's own data.

It needs no generator state, so a resume is exact, replicas agree and sharding changes nothing.
"""

import functools
import hashlib
from typing import NamedTuple

from lowbit.ir import Expr, as_float, as_int, bits_of, shift_in_zeros

_GOLDEN_RATIO = 0x9E3779B1
_GOLDEN_RATIO_OF_BF16 = 0x79B19E37  # times a last place of BF16, which is 2**16, it is the golden ratio
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)


class Rounding(NamedTuple):
    """To nearest, unless there is a `dither` to round stochastically with."""

    dither: Expr | None = None
    toward_zero: Expr | None = None  # where to round down instead; signed state codecs honour it
    is_under_root: bool = False  # the reader divides by this value's square root; log codecs honour it
    at_most_doubles: bool = False  # never round up to more than twice the value; 4-bit signed state honours it


NEAREST = Rounding()
LEEWAY = 1 / 64  # a value this far below a level counts as on it when rounding toward zero


@functools.lru_cache(maxsize=1 << 16)
def noise_key(*identity: int | str) -> int:
    """31 bits that depend on `identity` alone, and are the same in every process."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


class NoiseSource:
    """Uncorrelated streams of random bits, best at the top: one for each value that a kernel rounds."""

    def __init__(self, key: Expr, step: Expr, index: Expr) -> None:
        self.step = step
        self._key, self._index = key, index
        self._data: Expr | None = None
        self._streams = 0

    def mix_in(self, data: Expr) -> None:
        """Make all noise depend on each element's own `data`, such as its gradient.

        A new optimizer counts its steps from one again. With the same noise as last time, an element that was rounded
        down would be rounded down again, and the errors would add up where they should cancel.
        """
        self._data = as_int(data)

    def mix_into_key(self, bits: Expr) -> None:
        self._key = self._key ^ bits

    def next_rounding(self, data: Expr | None = None) -> Rounding:
        """`data` is mixed into this stream alone, and is what sets it apart from the first."""
        # The key is hashed once per tensor, and an element pays for one product. The square of an odd number is
        # uniform, and being quadratic in the index, it is uncorrelated at every distance.
        odd = self._index * (2 * _GOLDEN_RATIO) + (_hash(self._key + self.step * _GOLDEN_RATIO) | 1)
        # A BF16 gradient has only a few hundred likely values, and so few random numbers would be too uneven. So only
        # the sign and the exponent are hashed. The mantissa shifts the result by multiples of the golden ratio, which
        # spread evenly.
        dither = odd * (odd if self._data is None else odd + shift_in_zeros(self._data, 23))
        if data is None:
            dither = dither * pow(_MULTIPLIERS[1], self._streams, 1 << 32) if self._streams else dither
            self._streams += 1
        dither = dither if self._data is None else self._data * _GOLDEN_RATIO_OF_BF16 + dither
        return Rounding(dither if data is None else as_int(data) * odd + dither)


def one_to_two(dither: Expr) -> Expr:
    """Uniform in [1, 2)."""
    return as_float(shift_in_zeros(dither, 9) | bits_of(1.0))


def fraction_of(dither: Expr) -> Expr:
    """Uniform in [0, 1)."""
    return one_to_two(dither) - 1.0


def second_fraction_of(dither: Expr) -> Expr:
    """Uncorrelated with `fraction_of(dither)`, for a value that is rounded twice."""
    return fraction_of(dither * _MULTIPLIERS[0])


def _hash(x: Expr) -> Expr:
    for multiplier in _MULTIPLIERS:
        x = (x ^ shift_in_zeros(x, 16)) * multiplier
    return x ^ shift_in_zeros(x, 16)
