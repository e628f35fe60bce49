"""Multiplies a few rows by a quantized weight without decoding it in memory, as generating text needs."""

import functools

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.codec import Encoding
from lowbit.formats.layout import Layout, ceil_div
from lowbit.kernels import reference
from lowbit.kernels.backends import Backend, backend_for
from lowbit.kernels.job import Job
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.kernels.packed import Packed
from lowbit.kernels.product import COLUMN_MULTIPLE, ROWS_AT_ONCE, Launch, ProductJob, product_for
from lowbit.kernels.trial import encoded, on_trial

MOST_ROWS = 16  # for each matrix. With more, decoding once for the vendor's product is faster
FEWEST_ELEMENTS = 1 << 16  # a smaller weight decodes into the cache, and is not worth compiling for


def multiply(
    inputs: Tensor, weight: Packed, shape: tuple[int, int, int], bias: Tensor | None = None, ends: Tensor | None = None
) -> Tensor | None:
    """`inputs @ weight.T + bias`, or None if these shapes or tensors are not for the kernel.

    `shape` is the weight's, as a stack of matrices. Matrix i takes the inputs from `ends[i - 1]` up to `ends[i]`.
    """
    (matrices, rows, columns), (encoding, layout) = shape, weight.form
    count = inputs.numel() // columns
    if not 0 < count <= MOST_ROWS * matrices or layout.numel < FEWEST_ELEMENTS or inputs.dtype not in FLOAT_DTYPES:
        return None
    if columns % (COLUMN_MULTIPLE if layout.columns == columns else encoding.alignment) or layout.columns % columns:
        return None
    device = weight.device
    operands = [each.contiguous() for each in (inputs, bias, ends) if each is not None]
    buffers, addresses = weight.addresses(), compat.plain_addresses(operands)
    if not (buffers and addresses) or any(each.device != device for each in operands):
        return None
    if device.type != "cpu" and any(address % 8 for address in (addresses[0], *buffers)):  # a GPU loads whole words
        return None
    if not (launch := _launch_for(encoding, inputs.dtype, ceil_div(count, matrices), device, backend_for(device))):
        return None
    output = (inputs.new_empty if ends is None else inputs.new_zeros)((*inputs.shape[:-1], rows))
    if type(output) is not Tensor:  # a mode, such as a tracer's, has made it
        return None
    others = (0 if bias is None else addresses[1], 0 if ends is None else addresses[-1])
    launch(ProductJob(addresses[0], output.data_ptr(), *others, count, *shape), buffers)
    return output


@functools.cache
def _launch_for(
    encoding: Encoding, dtype: torch.dtype, rows: int, device: torch.device, backend: Backend
) -> Launch | None:
    at_once = next((each for each in ROWS_AT_ONCE if each >= rows), ROWS_AT_ONCE[-1])
    if not backend.product_launch or at_once != rows:
        return backend.product_launch and _launch_for(encoding, dtype, at_once, device, backend)
    if compat.is_capturing(device):
        raise RuntimeError(
            "lowbit checks its kernels on first use. Run the model once before you capture a CUDA graph."
        )
    return on_trial(
        "a few rows",
        device,
        functools.partial(backend.product_launch, product_for(encoding, dtype, rows), device),
        lambda launch: backend.name == "cpu" or agrees_with_reference(launch, encoding, dtype, device),
    )


def agrees_with_reference(launch: Launch, encoding: Encoding, dtype: torch.dtype, device: torch.device) -> bool:
    """On one matrix with a bias, and on a stack. The order of a sum is the kernel's own, so last bits may differ."""
    generator = torch.Generator().manual_seed(0)
    count, rows, columns = 11, 5, max(encoding.alignment, 1024) + 3 * COLUMN_MULTIPLE
    values, inputs, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((3 * rows, columns), (count, columns), (rows,))
    )
    weight, inputs, bias = encoded(encoding, Layout(3 * rows, columns), values), inputs.to(dtype), bias.to(dtype)
    job = Job(weight.layout, {"target": values, "source": weight})
    reference.launch(product_for(encoding, dtype, 1).decode.program, job, [])
    sums, ends = inputs.double() @ values.double().t(), torch.tensor([2, 2, count], dtype=torch.int32, device="cpu")
    expected = torch.stack([sums[:, :rows] + bias, torch.cat([sums[:2, :rows], sums[2:, 2 * rows :]])])

    found, moved = torch.zeros_like(expected, dtype=dtype, device=device), weight.map(lambda each: each.to(device))
    inputs, bias, ends = (each.to(device) for each in (inputs, bias, ends))
    for output, *others, matrices in ((found[0], bias.data_ptr(), 0, 1), (found[1], 0, ends.data_ptr(), 3)):
        described = ProductJob(inputs.data_ptr(), output.data_ptr(), *others, count, matrices, rows, columns)  # type: ignore[call-arg]
        launch(described, [each.data_ptr() for each in moved.buffers])
    return torch.allclose(found.cpu().double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-3)
