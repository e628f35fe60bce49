"""The formats that users name, and the codecs behind them."""

import importlib
from collections.abc import Collection
from typing import Any

from lowbit.formats.absmax import E4M3Codec, Int12Codec, LinearCodec, SquareRootCodec
from lowbit.formats.affine import GGUF_FORMATS, AffineResidual
from lowbit.formats.codec import Codec, Encoding
from lowbit.formats.elements import Element
from lowbit.formats.fp32 import FP32Codec
from lowbit.formats.gradient_codec import GradientCodec
from lowbit.formats.layout import check_block_size
from lowbit.formats.logarithmic import LogCodec
from lowbit.formats.mixed import MixedCodec
from lowbit.formats.published import PublishedCodec, PublishedResidual, published_codecs
from lowbit.formats.residual import ABSMAX_RESIDUALS
from lowbit.formats.tabular import E2M1Codec, NF4Codec

# The newest that this release reads. Each version only adds to the one before.
FORMAT_VERSION = 4

# Smaller state and gradients, such as those of biases and norms, hold little memory and stay plain.
MIN_QUANTIZED_SIZE = 4096


class StateFormat:
    def __init__(self, signed: Codec, non_negative: Codec, block_size: int) -> None:
        mixed = MixedCodec(f"{signed.name}+{non_negative.name}", signed, non_negative)
        self.codecs = {True: signed, False: non_negative, None: mixed}  # by whether the state is signed
        self.block_size = block_size


STATE_FORMATS = {
    "8bit": StateFormat(
        SquareRootCodec("sqrt8", bits=8),
        LogCodec("log8", bits=8, top=254, fine_octaves=32, coarse_levels=128),
        block_size=256,
    ),
    "fp8": StateFormat(
        E4M3Codec("e4m3", bits=8, flushes_small_values=True),
        LogCodec("log7", bits=8, top=126, fine_octaves=16, coarse_levels=64),
        block_size=256,
    ),
    "4bit": StateFormat(
        SquareRootCodec("sqrt4", bits=4),
        LogCodec("log4", bits=4, top=14, fine_octaves=12, coarse_levels=8),
        block_size=128,
    ),
}

# These fit a block's scale to its largest value at every write, so plain exact values give the same codes back. The
# published formats below must keep the scales that they were loaded with, and so are a family of their own.
WEIGHT_FORMATS = {
    "fp8": Encoding(E4M3Codec("e4m3-weight", bits=8, flushes_small_values=False), block_size=128),
    "int8": Encoding(LinearCodec("int8", bits=8), block_size=64),
    "nf4": Encoding(NF4Codec("nf4", bits=4), block_size=64),
    "fp4": Encoding(E2M1Codec("e2m1", bits=4), block_size=64),
    "int12": Encoding(Int12Codec("int12", bits=12), block_size=64),
}

# Each format's element, as the path of an `Element` in this package, its type of scale if that is not the weight's
# dtype, and its block size. A new format is one line here.
_TABLE = {
    "int4": ("elements.INT4", None, 32),
    "mxfp4": ("elements.E2M1", "e8m0", 32),
    "mxfp8": ("elements.E4M3", "e8m0", 32),
    "nvfp4": ("elements.E2M1", "e4m3", 16),
    "bnb-fp4": ("elements.BNB_FP4", "fp32", 64),
}


def _element_at(path: str) -> Element:
    module, _, name = path.rpartition(".")
    element: Element = getattr(importlib.import_module(f"{__package__}.{module}"), name)
    if element.version > FORMAT_VERSION:
        raise ValueError(f"{path} has version {element.version}, whose files would not load. Raise FORMAT_VERSION.")
    return element


PUBLISHED_FORMATS = {name: (_element_at(path).name, scale, size) for name, (path, scale, size) in _TABLE.items()}
# The table's kinds, and those that only files or `quantize_`'s options have.
PUBLISHED_CODECS = published_codecs((_element_at(path), scale) for path, scale, _ in _TABLE.values())

TRAINED_BITS = 12  # of a trained weight's code and residual together, by default
RESIDUAL_CODECS = {
    (encoding.codec, bits): ABSMAX_RESIDUALS[type(encoding.codec)](encoding.codec, bits)
    for encoding in WEIGHT_FORMATS.values()
    for bits in (4, 8)
}
RESIDUAL_CODECS |= {(x, bits): PublishedResidual(x, bits) for x in PUBLISHED_CODECS.values() for bits in (4, 8)}
_AFFINE_CODECS: list[Any] = [encoding.codec for encoding in GGUF_FORMATS.values()]
RESIDUAL_CODECS |= {(x, bits): AffineResidual(x, bits) for x in _AFFINE_CODECS for bits in (4, 8)}
FP32_CODEC = FP32Codec()
WEIGHT_CODECS = [*(encoding.codec for encoding in WEIGHT_FORMATS.values()), *PUBLISHED_CODECS.values(), FP32_CODEC]
WEIGHT_CODECS += _AFFINE_CODECS

GRADIENT_FORMATS = {"8bit": Encoding(GradientCodec("gradient8", bits=8), block_size=256)}


def _format_of(codec: PublishedCodec) -> str:
    element, scale_type = codec.element.name, codec.scale_type.name
    if element == "e4m3" and (scale_type != "e8m0" or codec.is_shared):
        return "fp8"
    names = {scale: name for name, (own, scale, _) in reversed(PUBLISHED_FORMATS.items()) if own == element}
    return names.get("e4m3" if codec.has_tensor_scale else scale_type) or names.get(None, element)


FORMAT_NAMES = {codec: name for name, format in STATE_FORMATS.items() for codec in format.codecs.values()}
FORMAT_NAMES |= {encoding.codec: name for name, encoding in (*WEIGHT_FORMATS.items(), *GRADIENT_FORMATS.items())}
FORMAT_NAMES |= {codec: _format_of(codec) for codec in PUBLISHED_CODECS.values()}
FORMAT_NAMES |= {codec: codec.name for codec in _AFFINE_CODECS}
FORMAT_NAMES[FP32_CODEC] = "fp32"
CODECS = {codec.name: codec for codec in (*FORMAT_NAMES, *RESIDUAL_CODECS.values())}


def state_encoding(format: str, signed: bool | None, block_size: int | None = None) -> Encoding:
    check_format(format, STATE_FORMATS)
    chosen = STATE_FORMATS[format]
    return _resized(Encoding(chosen.codecs[signed], chosen.block_size), block_size)


def weight_encoding(format: str, block_size: int | None = None) -> Encoding:
    check_format(format, WEIGHT_FORMATS)
    return _resized(WEIGHT_FORMATS[format], block_size)


def residual_bits_for(codec: Codec, asked: object = None) -> int:
    if asked is None:
        return 0 if codec.bits >= TRAINED_BITS else 4 if codec.bits + 4 >= TRAINED_BITS else 8
    if type(asked) is not int or (asked and (codec, asked) not in RESIDUAL_CODECS):
        raise ValueError(f"residual_bits must be None, 0, 4 or 8, not {asked!r}.")
    return asked


def gradient_encoding(format: str, block_size: int | None = None) -> Encoding:
    check_format(format, GRADIENT_FORMATS)
    return _resized(GRADIENT_FORMATS[format], block_size)


def _resized(encoding: Encoding, block_size: int | None) -> Encoding:
    if block_size is None:
        return encoding
    check_block_size(block_size)
    return encoding._replace(block_size=block_size)


def check_format(format: object, known: Collection[str]) -> None:
    if not isinstance(format, str) or format not in known:
        raise ValueError(f"Unknown format {format!r}. Choose one of {', '.join(map(repr, known))}.")


def check_version(version: object, subject: str) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{subject} is damaged: its format version is {version!r}. Restore it from another copy.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{subject} has format version {version}, but this lowbit reads up to {FORMAT_VERSION}. Upgrade lowbit."
        )
