"""The codec that does not round."""

import torch

from lowbit.formats.codec import Buffer, Codec, Encoded
from lowbit.formats.noise import NEAREST, Rounding
from lowbit.ir import Expr, as_float, as_int, constant


class FP32Codec(Codec):
    """Whole floats: for long sums of gradients, and for results that appear as 16 bits without being rounded."""

    name, bits, scale_count, version = "fp32", 32, 1, 3
    proportional_to_scales = True

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return Buffer("codes", torch.float32, 32), super().buffers[1]

    def encode(self, value: Expr, block_size: int, rounding: Rounding) -> Encoded:
        return self.read(as_int(value), (constant(1.0, "float"),))

    def encode_under(self, held: Encoded, value: Expr) -> Encoded:
        return self.encode(value, 1, NEAREST)

    def read(self, stored_code: Expr, scales: tuple[Expr, ...]) -> Encoded:
        return Encoded(stored_code, scales, constant(True, "bool"))

    def decode(self, encoded: Encoded) -> Expr:
        return as_float(encoded.code) * encoded.scales[0]
