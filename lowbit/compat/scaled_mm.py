"""PyTorch's 8-bit matrix products, and the hardware on which they are fast."""

import torch
from torch import Tensor

INT8_PRODUCT = torch._int_mm


def fp8_product(left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, dtype: torch.dtype) -> Tensor:
    return torch._scaled_mm(left, right, scale_a=left_scales, scale_b=right_scales, out_dtype=dtype)


def has_fast_product(format: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= ((8, 9) if format == "fp8" else (7, 5))
    # Without both of these, `_int_mm` is a plain loop that takes over twenty times as long as FP32.
    has_vnni = getattr(torch.cpu, "_is_vnni_supported", lambda: False)()
    return (format, device.type) == ("int8", "cpu") and has_vnni and torch.backends.mkldnn.is_available()
