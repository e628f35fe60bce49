"""The codec for state whose meaning is unknown."""

from dataclasses import dataclass, replace

from lowbit.formats.codec import Codec, Encoded
from lowbit.formats.noise import Rounding
from lowbit.ir import Expr, Value, block_any, same_kind, shortcut, where


@dataclass(eq=False, repr=False)
class MixedCodec(Codec):
    """Uses `non_negative` for each block that it can hold, and `signed` for the others, whose first scale is -1.

    So state that an optimizer divides by never rounds to zero, and nobody has to say which state that is.
    """

    name: str
    signed: Codec
    non_negative: Codec
    expects_signed: bool | None = None

    scale_count = 2
    lowest_scale = -1.0

    def __post_init__(self) -> None:
        self.bits = self.signed.bits
        self.has_useful_shortcuts = self.expects_signed is not None  # or the guards of one half fail in every block

    def expecting(self, signed: bool) -> Codec:
        return replace(self, expects_signed=signed)

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        is_signed = block_any(value < 0.0, block_size)
        signed, other = (codec.encode(value, block_size, rounding) for codec in (self.signed, self.non_negative))
        first = self._choose(is_signed, self.lowest_scale, other.scales[0])
        scales = first, self._choose(is_signed, signed.scales[0], other.scales[1])
        return self.read(self._choose(is_signed, signed.code, other.code) & ((1 << self.bits) - 1), scales)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return self.non_negative.read(stored_code, scales)

    def decode(self, encoded: Encoded) -> Expr:
        signed = self.signed.decode(self.signed.read(encoded.code, encoded.scales[1:]))
        return self._choose(encoded.scales[0] < 0.0, signed, self.non_negative.decode(encoded))

    def _choose(self, is_signed: Expr, signed: Value, other: Expr) -> Expr:
        either = where(is_signed, signed, other)
        if self.expects_signed is None:
            return either
        return (
            shortcut(is_signed, same_kind(signed, other)[0], either)
            if self.expects_signed
            else shortcut(~is_signed, other, either)
        )
