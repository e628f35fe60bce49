"""Moves codes and scales between the blocks of GGUF's types and lowbit's buffers. No value is rounded here."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.formats.affine import GGUF_FORMATS
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout
from lowbit.formats.schemes import WeightFormat
from lowbit.kernels.packed import Packed

PLAIN_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class _Field(NamedTuple):
    """Consecutive bytes of a block, and how they map to the bytes of some buffers. Each block is a row."""

    buffers: tuple[str, ...]
    size: int
    read: Callable[[Tensor], Sequence[Tensor]] = lambda data: [data]
    write: Callable[..., Tensor] = lambda data: data


def _unpacked(data: Tensor, bits: int, run: int) -> Tensor:
    """A byte for each item. Each `run` bytes hold that many consecutive items in their lowest bits, and so on up."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def _packed(items: Tensor, bits: int, run: int) -> Tensor:
    planes = (items & (1 << bits) - 1).unflatten(1, (-1, 8 // bits, run)).unbind(2)
    return sum((plane << bits * number for number, plane in enumerate(planes[1:], 1)), planes[0]).flatten(1)


def _codes(size: int, bits: int, run: int, buffer: str = "codes") -> _Field:
    """lowbit's own runs are one byte long."""
    return _Field(
        (buffer,),
        size,
        lambda data: [_packed(_unpacked(data, bits, run), bits, 1)],
        lambda data: _packed(_unpacked(data, bits, 1), bits, run),
    )


def _signed_scales(count: int, runs: tuple[int, int], is_high_first: bool) -> _Field:
    """Six bits each, with 32 added: four in one place, and two in another."""
    sizes, order = (count // 2, count // 4), -1 if is_high_first else 1

    def read(data: Tensor) -> list[Tensor]:
        low, high = data.split(list(sizes[::order]), 1)[::order]
        return [(_unpacked(low, 4, runs[0]) | _unpacked(high, 2, runs[1]) << 4) - 32]

    def write(scales: Tensor) -> Tensor:
        return torch.cat([_packed(scales + 32, 4, runs[0]), _packed(scales + 32 >> 4, 2, runs[1])][::order], 1)

    return _Field(("scales",), sum(sizes), read, write)


def _read_pairs(data: Tensor) -> list[Tensor]:
    """Eight scales and eight offsets of six bits. The last four of each have their top bits above the first four."""
    *firsts, lasts = data.split(4, 1)
    return [torch.cat([x & 63, low | x >> 6 << 4], 1) for x, low in zip(firsts, (lasts & 15, lasts >> 4))]


def _write_pairs(scales: Tensor, offsets: Tensor) -> Tensor:
    firsts = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, offsets)]
    return torch.cat([*firsts, scales[:, 4:] & 15 | offsets[:, 4:] << 4], 1)


_SCALE, _LOWEST = _Field(("scales",), 2), _Field(("block_offsets",), 2)
_SUPER_SCALE, _SUPER_OFFSET = _Field(("super_scales",), 2), _Field(("super_offsets",), 2)
_PAIRS = _Field(("scales", "block_offsets"), 12, _read_pairs, _write_pairs)
_FIFTH_BITS, _HIGH_BITS = _Field(("high_codes",), 4), _codes(32, 1, 32, "high_codes")
_FIELDS = {
    "Q8_0": (_SCALE, _Field(("codes",), 32, lambda data: [data ^ 0x80], lambda data: data ^ 0x80)),
    "Q4_0": (_SCALE, _codes(16, 4, 16)),
    "Q4_1": (_SCALE, _LOWEST, _codes(16, 4, 16)),
    "Q5_0": (_SCALE, _FIFTH_BITS, _codes(16, 4, 16)),
    "Q5_1": (_SCALE, _LOWEST, _FIFTH_BITS, _codes(16, 4, 16)),
    "Q2_K": (_Field(("scales",), 16), _codes(64, 2, 32), _SUPER_SCALE, _SUPER_OFFSET),
    "Q3_K": (_HIGH_BITS, _codes(64, 2, 32), _signed_scales(16, (8, 4), is_high_first=False), _SUPER_SCALE),
    "Q4_K": (_SUPER_SCALE, _SUPER_OFFSET, _PAIRS, _codes(128, 4, 32)),
    "Q5_K": (_SUPER_SCALE, _SUPER_OFFSET, _PAIRS, _HIGH_BITS, _codes(128, 4, 32)),
    "Q6_K": (_codes(128, 4, 64), _codes(64, 2, 32, "high_codes"), _Field(("scales",), 16), _SUPER_SCALE),
    "IQ4_NL": (_SCALE, _codes(16, 4, 16)),
    "IQ4_XS": (_SUPER_SCALE, _signed_scales(8, (1, 1), is_high_first=True), _codes(128, 4, 16)),
    "MXFP4": (_Field(("scales",), 1), _codes(16, 4, 16)),
}
ENCODINGS: dict[str, Encoding] = {name.upper(): encoding for name, encoding in GGUF_FORMATS.items()}
ENCODINGS["MXFP4"] = WeightFormat("mxfp4").storage((1, 256), torch.float32).encoding


def from_blocks(data: Tensor, kind: str, shape: Sequence[int]) -> Packed:
    """`data` has the bytes of a tensor of that type."""
    fields, packed = _FIELDS[kind], Packed.zeros(ENCODINGS[kind], Layout.of(tuple(shape)), data.device)
    sizes = [field.size for field in fields]
    for field, own in zip(fields, data.reshape(-1, sum(sizes)).split(sizes, 1)):
        for name, items in zip(field.buffers, field.read(own)):
            packed.named_buffers[name].view(torch.uint8).view(items.shape).copy_(items)
    return packed


def to_blocks(packed: Packed, kind: str) -> Tensor:
    count = packed.layout.numel // packed.encoding.alignment
    buffers = {name: each.cpu().view(torch.uint8).reshape(count, -1) for name, each in packed.named_buffers.items()}
    return torch.cat([field.write(*map(buffers.__getitem__, field.buffers)) for field in _FIELDS[kind]], 1)
