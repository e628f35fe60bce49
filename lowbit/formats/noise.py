"""Rounding noise: a pure function of (seed, tensor, step, element index) and of the element's own data.

It needs no generator state, so a resume is exact, replicas agree and sharding changes nothing.
"""

import functools
import hashlib
from typing import NamedTuple

from lowbit.ir import Expr, Value, as_float, as_int, bits_of, shift_in_zeros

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
        self._data: Value = 0
        self._shift: Expr | None = None
        self._streams = 0

    def mix_in(self, data: Expr) -> None:
        """Make all noise depend on each element's own `data`, such as its gradient.

        A new optimizer counts its steps from one again. With the same noise as last time, an element that was rounded
        down would be rounded down again, and the errors would add up where they should cancel.
        """
        # A BF16 gradient has only a few hundred likely values, and so few random numbers would be too uneven. So only
        # the sign and the exponent are hashed. The mantissa shifts the result by multiples of the golden ratio, which
        # spread evenly.
        self._data, self._shift = as_int(data) >> 23, as_int(data) * _GOLDEN_RATIO_OF_BF16

    def mix_into_key(self, bits: Expr) -> None:
        self._key = self._key ^ bits

    def next_rounding(self, data: Expr | None = None) -> Rounding:
        """`data` is mixed into this stream alone."""
        first = _hash(self._key + self.step * _GOLDEN_RATIO)
        second = _hash(first ^ self._key)
        # The keys are hashed once per tensor, and an element pays for one product. Being quadratic in the index, it is
        # uncorrelated at every distance. One factor is odd, so it is uniform, and any change to the other scrambles it.
        odd = self._index * (2 * _GOLDEN_RATIO) + (first | 1)
        product = odd * (self._index * _MULTIPLIERS[0] + second + self._data)
        dither = product * pow(_MULTIPLIERS[1], self._streams, 1 << 32) if self._streams else product
        self._streams += 1
        if data is not None:  # a product's top bits depend on a factor's lower ones, so the exponent has to move down
            dither = (dither + (as_int(data) >> 6)) * odd
        return Rounding(dither if self._shift is None else dither + self._shift)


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
