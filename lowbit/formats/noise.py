"""Rounding noise: a pure function of (seed, tensor, step, element index).

It needs no generator state, so a resume is exact, replicas agree and sharding changes nothing.
"""

import functools
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from lowbit.formats.expr import Expr, as_float, bits_of, shift_in_zeros

_GOLDEN_RATIO = 0x9E3779B1
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B, 0x2C1B3C6D, 0x297A2D39, 0x85EBCA6B, 0xC2B2AE35)


class Rounding(NamedTuple):
    """To nearest, unless there is a `dither` to round stochastically with."""

    dither: Expr | None = None
    toward_zero: Expr | None = None  # where to round down instead; signed state codecs honour it


NEAREST = Rounding()
LEEWAY = 1 / 64  # a value this far below a level counts as on it when rounding toward zero


@functools.lru_cache(maxsize=1 << 16)
def noise_key(*identity: int | str) -> int:
    """31 bits that depend on `identity` alone, and are the same in every process."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def dithers(key: Expr, step: Expr, index: Expr) -> Iterator[Expr]:
    """Uncorrelated streams of random bits, best at the top: one for each value to be rounded."""
    first = _hash(key + step * _GOLDEN_RATIO)
    second = _hash(first ^ key)
    # The keys are mixed once per tensor, and an element pays for one product. Being quadratic in the
    # index, it is uncorrelated at every distance. Its first factor is odd, so it is uniform.
    product = (index * (2 * _GOLDEN_RATIO) + (first | 1)) * (index * _MULTIPLIERS[0] + second)
    return iter([product, *(product * multiplier for multiplier in _MULTIPLIERS[1:])])


def one_to_two(dither: Expr) -> Expr:
    """Uniform in [1, 2)."""
    return as_float(shift_in_zeros(dither, 9) | bits_of(1.0))


def fraction_of(dither: Expr) -> Expr:
    """Uniform in [0, 1)."""
    return one_to_two(dither) - 1.0


def _hash(x: Expr) -> Expr:
    for multiplier in _MULTIPLIERS[:2]:
        x = (x ^ shift_in_zeros(x, 16)) * multiplier
    return x ^ shift_in_zeros(x, 16)
