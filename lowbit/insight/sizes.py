"""Amounts of memory, as people type them and read them."""

import math
import re

_PREFIXES = ("", "k", "m", "g", "t")
_LEAST = 10**6


def parse_size(size: int | float | str) -> int:
    """GB and G are 10⁹ bytes, and GiB is 2³⁰. A bare number counts bytes."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    count = float(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES.index(match[2] or "") if match else 0
    if not _LEAST <= count < math.inf:
        raise ValueError(f"{size!r} is no amount of memory from 1 MB up. Write it with a unit, as in 24GB or 23.5 GiB.")
    return round(count)


def format_size(count: float) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}" if count else "0"


def format_table(rows: list[list[str]]) -> list[str]:
    """The first column is flush left, and the others are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows]
