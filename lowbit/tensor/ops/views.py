"""Views. Each is the same payload under another shape, strides and offset."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.quantized import QuantizedTensor

aten = torch.ops.aten


def view(op: compat.Op, tensor: QuantizedTensor, /, *args: Any, **kwargs: Any) -> Any:
    """Needed by slicing and by checkpoint resharding."""

    def shaped_like(model: Tensor) -> QuantizedTensor:
        if model.dtype != tensor.dtype or model.is_neg():
            raise NotImplementedError(f"A quantized tensor has no {op} view. Call .dequantize() first.")
        return _alias(tensor, model.shape, model.stride(), int(model.storage_offset()))

    with compat.untraced():
        models = op(_stand_in(tensor), *args, **kwargs)
    return compat.map_tensors(shaped_like, models)


def detach(op: compat.Op, tensor: QuantizedTensor) -> QuantizedTensor:
    """Needed by `nn.Parameter`, and whenever autograd saves a weight."""
    if isinstance(tensor, torch.nn.Parameter) and compat.is_within_deepspeed():
        raise TypeError("DeepSpeed cannot hold quantized weights. Use fully_shard, or call lowbit.dequantize_ first.")
    return _alias(tensor, tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def transpose(op: compat.Op, tensor: QuantizedTensor) -> QuantizedTensor:
    """Linear layers call this twice in each step, so it does without a stand-in."""
    if tensor.dim() > 2:
        return view(op, tensor)
    return _alias(tensor, tensor.shape[::-1], tensor.stride()[::-1], int(tensor.storage_offset()))


def _alias(tensor: QuantizedTensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> QuantizedTensor:
    tensor._note_use()
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        return type(tensor)(tensor._payload, shape, tensor.dtype, strides, offset)
    # A view shares its base's version counter, which a tensor made in inference mode lacks.
    with torch.inference_mode(tensor.is_inference()):
        return type(tensor)(tensor._payload, shape, tensor.dtype, strides, offset)


def refuse_reshaping_in_place(op: compat.Op, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    if op is aten.resize_.default and tuple(args[0]) == tensor.shape:
        return tensor
    raise NotImplementedError(f"{op} cannot reshape or replace a quantized tensor in place. Use a view, or copy_().")


def _stand_in(tensor: QuantizedTensor) -> Tensor:
    """A tensor without data on which PyTorch itself works out the view."""
    storage = torch.empty(tensor._payload.packed.layout.numel, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


HANDLERS: dict[compat.Op, Callable[..., Any]] = {
    aten.detach.default: detach,
    aten.t.default: transpose,
}
