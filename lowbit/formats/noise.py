"""Rounding noise: a pure function of (seed, tensor, step, element index).

It needs no generator state, so a resume is exact, replicas agree and sharding changes nothing.
"""

import functools
import hashlib
from collections.abc import Iterator

from lowbit.formats.expr import Expr, as_float, bits_of, shift_in_zeros

_GOLDEN_RATIO = 0x9E3779B1
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B, 0x2C1B3C6D, 0x297A2D39, 0x85EBCA6B, 0xC2B2AE35)


@functools.lru_cache(maxsize=1 << 16)
def noise_key(*identity: int | str) -> int:
    """31 bits that depend on `identity` alone, and are the same in every process."""
    digest = hashlib.blake2b(repr(identity).encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 1


def dithers(key: Expr, step: Expr, index: Expr) -> Iterator[Expr]:
    """Uncorrelated streams of random bits, best at the top: one for each value to be rounded."""
    start = key + step * _GOLDEN_RATIO
    for multiplier in _MULTIPLIERS[:2]:
        start = _fold(start) * multiplier
    # The thorough mixing above runs once per tensor; an element pays for one round.
    mixed = _fold(index * _GOLDEN_RATIO + _fold(start))
    return (mixed * multiplier for multiplier in _MULTIPLIERS)


def one_to_two(dither: Expr) -> Expr:
    """Uniform in [1, 2)."""
    return as_float(shift_in_zeros(dither, 9) | bits_of(1.0))


def fraction_of(dither: Expr) -> Expr:
    """Uniform in [0, 1)."""
    return one_to_two(dither) - 1.0


def _fold(x: Expr) -> Expr:
    return x ^ shift_in_zeros(x, 16)
