"""From the format that a user names, or that a file has, to the way in which one weight is stored."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lowbit.formats.affine import GGUF_FORMATS
from lowbit.formats.catalog import (
    PUBLISHED_CODECS,
    PUBLISHED_FORMATS,
    WEIGHT_FORMATS,
    check_format,
    residual_bits_for,
    weight_encoding,
)
from lowbit.formats.codec import Codec, Encoding
from lowbit.formats.layout import BLOCK_SIZES, Layout, are_counts, check_block_size
from lowbit.formats.published import TENSOR_SCALE_SPAN, PublishedCodec
from lowbit.formats.scale_types import FLOAT_SCALES, TWO_LEVEL_SCALES

BlockSize = int | str | Sequence[int] | None
ALL = 0  # as a side of a tile: the whole matrix's

_NAMED_TILES = {"row": (1, ALL), "tensor": (ALL, ALL)}
_ELEMENTS = {"int4": "int4", "int8": "int8", "fp8": "e4m3"}  # of the formats that take a tile
_LONGEST_SHARING_BLOCK = 256


class Scheme(NamedTuple):
    """How a matrix of shape (outputs, inputs) is quantized."""

    element: str
    scale_type: str
    tile: tuple[int, int]  # the rows and columns that share a scale
    has_zero_point: bool = False


class Grid(NamedTuple):
    """Which blocks share a scale: the tensor is a stack of matrices, and each is cut into tiles."""

    matrices: int
    rows: int
    columns: int
    tile_rows: int
    tile_columns: int

    @property
    def numel(self) -> int:
        return self.matrices * self.rows * self.columns

    @property
    def tile(self) -> tuple[int, int]:
        return self.tile_rows or max(self.rows, 1), self.tile_columns or max(self.columns, 1)


class Storage(NamedTuple):
    encoding: Encoding
    grid: Grid | None = None


class WeightFormat:
    """The checked options of `quantize_`."""

    def __init__(
        self, format: str, block_size: BlockSize = None, zero_point: bool = False, residual_bits: int | None = None
    ) -> None:
        check_format(format, [*WEIGHT_FORMATS, *PUBLISHED_FORMATS, *GGUF_FORMATS])
        if zero_point not in (False, True) or (zero_point and format not in ("int4", "int8")):
            raise ValueError(f"zero_point is True or False, and only int4 and int8 can have one, not {format!r}.")
        tile = _tile_of(block_size)
        if tile and format not in _ELEMENTS:
            raise ValueError(f"{format!r} cannot have block_size={block_size!r}. Only int4, int8 and fp8 take that.")
        self.name, self.has_default_scales = format, block_size is None and not zero_point
        is_absmax = format in WEIGHT_FORMATS and not tile and not zero_point
        self._encoding = weight_encoding(format, block_size) if is_absmax else None  # type: ignore[arg-type]
        if format in GGUF_FORMATS:
            self._encoding = GGUF_FORMATS[format]
            if block_size not in (None, size := self._encoding.block_size):
                raise ValueError(f"{format!r} has blocks of {size} by its definition. Leave out block_size.")
        self._scheme = None if self._encoding else self._published_scheme(block_size, tile, zero_point)
        self.residual_bits = residual_bits_for(self.codec, residual_bits)

    def _published_scheme(self, block_size: Any, tile: tuple[int, int] | None, zero_point: bool) -> Scheme:
        format = self.name
        element, scale_type, size = PUBLISHED_FORMATS.get(format) or (_ELEMENTS[format], None, 64)
        if not tile and block_size is not None:
            check_block_size(block_size)
            if scale_type not in (None, "fp32") and block_size != size:
                raise ValueError(f"{format!r} has blocks of {size} by its definition. Leave out block_size.")
        return Scheme(element, scale_type or "", tile or (1, block_size or size), zero_point)

    @property
    def codec(self) -> Codec:
        """One with its number of bits."""
        return self.storage((256, 256), torch.float32).encoding.codec

    def storage(self, shape: Sequence[int], dtype: torch.dtype) -> Storage:
        """Scales of no other type have the weight's, as in published files."""
        if self._scheme is None:
            assert self._encoding is not None
            if self.name in GGUF_FORMATS and shape and shape[-1] % (size := self._encoding.alignment):
                raise ValueError(f"its rows have {shape[-1]} values, and {self.name} needs a multiple of {size}")
            return Storage(self._encoding)
        scheme = self._scheme._replace(scale_type=self._scheme.scale_type or FLOAT_SCALES[dtype])
        return storage_for(scheme, shape, matrices_of(shape), rows_may_share_blocks=True)


def _tile_of(block_size: BlockSize) -> tuple[int, int] | None:
    if block_size is None or isinstance(block_size, int | float):
        return None
    if isinstance(block_size, str) and block_size in _NAMED_TILES:
        return _NAMED_TILES[block_size]
    if not are_counts(block_size) or len(block_size) != 2 or not all(block_size) or block_size[1] % 16:
        raise ValueError(
            f'block_size must be a power of two from 16 to 4096, "row", "tensor", or rows and columns such as '
            f"(128, 128), with a multiple of 16 columns. It is {block_size!r}."
        )
    return int(block_size[0]), int(block_size[1])


def matrices_of(shape: Sequence[int]) -> tuple[int, int, int]:
    """How many there are, with their rows and columns. Fused experts are a stack, and a convolution is one."""
    if len(shape) == 3 and shape[2] % 16 == 0:
        return shape[0], shape[1], shape[2]
    return (1, shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, 1, math.prod(shape))


def storage_for(
    scheme: Scheme, shape: Sequence[int], matrices: tuple[int, int, int], rows_may_share_blocks: bool = False
) -> Storage:
    """Raises ValueError if no block can stay inside a tile."""
    element, scale_type, (tile_rows, tile_columns), has_zero_point = scheme
    layout, (count, rows, columns) = Layout.of(tuple(shape)), matrices
    # A block must end wherever a row of the matrices does, or a row of the layout, unless the two are the same.
    if layout.columns == columns or not layout.numel:
        lengths = [tile_columns]
    elif count * rows == 1:
        lengths = [tile_columns, layout.columns]
    else:
        lengths = [tile_columns, columns if tile_rows or tile_columns else rows * columns * (count > 1)]
    longest = math.gcd(*lengths)
    if tile_rows == 1 and tile_columns in BLOCK_SIZES and (longest == tile_columns or rows_may_share_blocks):
        encoding = Encoding(PUBLISHED_CODECS[element, scale_type, has_zero_point, False], tile_columns)
        if scale_type not in TWO_LEVEL_SCALES:
            return Storage(encoding)
        is_apart = rows * columns % TENSOR_SCALE_SPAN == 0  # otherwise all the matrices have one scale
        return Storage(encoding, Grid(*(matrices if is_apart else (1, count * rows, columns)), ALL, ALL))
    block_size = math.gcd(longest, _LONGEST_SHARING_BLOCK)
    if block_size < BLOCK_SIZES[0] or (element, scale_type, has_zero_point, True) not in PUBLISHED_CODECS:
        raise ValueError(f"its rows have {columns} values, and scales like these need a multiple of 16, or 128 or more")
    codec = PUBLISHED_CODECS[element, scale_type, has_zero_point, True]
    return Storage(Encoding(codec, block_size), Grid(count, rows, columns, tile_rows, tile_columns))


def scheme_of(storage: Storage) -> Scheme:
    (codec, block_size, _), grid = storage
    if not isinstance(codec, PublishedCodec):
        return Scheme(codec.name.removesuffix("-weight"), "fp32", (1, block_size))
    tile = (grid.tile_rows, grid.tile_columns) if grid and codec.is_shared else (1, block_size)
    return Scheme(codec.element.name, codec.scale_type.name, tile, codec.has_zero_point)


def block_size_of(storage: Storage) -> int | str | tuple[int, int]:
    """As `quantize_` takes it."""
    tile = scheme_of(storage).tile
    names = {tile: name for name, tile in _NAMED_TILES.items()}
    return names.get(tile) or (tile[1] if tile[0] == 1 else tile)
