"""Replaces each large gradient with a quantized one as soon as it is complete."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE, gradient_encoding
from lowbit.formats.codec import Encoding
from lowbit.formats.noise import noise_key
from lowbit.kernels.convert import FLOAT_DTYPES
from lowbit.notices import warn_once
from lowbit.tensor import QuantizedGradient, access


def quantize_gradients_(
    model: nn.Module, format: str = "8bit", *, block_size: int | None = None, seed: int = 0
) -> GradientQuantizer:
    """Hold the model's gradients in about one byte each from now on. The training loop can stay as it is.

    Accumulation adds in FP32 and rounds without bias. Gradients of under 4096 elements stay plain.

    Args:
        model: The module, after it has been moved to its device and sharded.
        format: "8bit".
        block_size: How many values share a scale: a power of two from 16 to 4096.
        seed: Selects the rounding noise.

    Example:
        >>> handle = lowbit.quantize_gradients_(model, "8bit")
        >>> model(torch.randn(4, 256)).sum().backward()
        >>> model[0].weight.grad.format
        '8bit'
        >>> handle.remove()
    """
    encoding = gradient_encoding(format, block_size)
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not {type(model).__name__}. Pass the model itself.")
    if quantizes_gradients(model):
        raise RuntimeError("This model's gradients are quantized already. Call remove() on the earlier handle.")
    return GradientQuantizer(model, encoding, seed)


def quantizes_gradients(model: nn.Module) -> bool:
    return any(map(_hook_of, model.parameters()))


def gradient_to_come(param: Tensor) -> Tensor:
    """This rank's part of the gradient as it will be held, on the meta device."""
    shard, hook = compat.local(param), _hook_of(param)
    if hook is None or param.numel() < MIN_QUANTIZED_SIZE:
        return torch.empty(shard.shape, dtype=getattr(param, "grad_dtype", None) or param.dtype, device="meta")
    return access.zeros(QuantizedGradient, hook.owner._encoding, shard.shape, "meta")


class GradientQuantizer:
    """The handle that `quantize_gradients_` returns.

    The parameters' hooks hold it, and Python's garbage collector cannot see through those. So it holds no parameter.
    """

    def __init__(self, model: nn.Module, encoding: Encoding, seed: int) -> None:
        self._model, self._encoding, self._seed = weakref.ref(model), encoding, seed
        self._hooks: list[Any] = []
        self._sizes: dict[int, int] = {}  # by each watched parameter's id
        self._graphs = compat.CompiledGraphs()
        self._is_first_gradient = self._has_new_parameters = True
        self._is_stopped = False
        self._watch(model)
        if not self._sizes:
            warn_once(
                "lowbit.quantize_gradients_ has nothing to do: no trainable parameter is float32, bfloat16 or float16 "
                f"and has {MIN_QUANTIZED_SIZE} elements or more."
            )
        _quantizers()[model] = self

    def remove(self) -> None:
        """Go back to plain gradients. Those that exist now are decoded."""
        self._stop()
        for hook in self._hooks:
            hook.remove()
        for param in model.parameters() if (model := self._model()) is not None else ():
            if isinstance(shard := compat.local(param.grad), QuantizedGradient):
                _set_gradient(param, shard.dequantize())

    def _stop(self) -> None:
        self._is_stopped = True
        if (model := self._model()) is not None and _quantizers().get(model) is self:
            del _quantizers()[model]

    def _watch(self, model: nn.Module) -> None:
        known, self._sizes = self._sizes, {}
        for position, param in enumerate(model.parameters()):
            if nn.parameter.is_lazy(param) or not param.requires_grad or param.dtype not in FLOAT_DTYPES:
                continue
            if param.numel() >= MIN_QUANTIZED_SIZE:
                self._sizes[id(param)] = param.numel()
            if not _hook_of(param):
                hook = _Hook(self, noise_key(self._seed, "gradient", position))
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))
            compat.reattach_gradient_hooks(param)
        self._has_new_parameters |= self._sizes != known

    def _before_step(self, model: nn.Module) -> None:
        """Moving, sharding or unfreezing a model leaves parameters without hooks, and nothing else would notice."""
        self._is_first_gradient = True
        self._watch(model)
        for param in model.parameters():
            if id(param) in self._sizes and _is_plain_dense(compat.local(param.grad)):
                warn_once(
                    "lowbit found a gradient unquantized at the optimizer's step. Call quantize_gradients_ after you "
                    "move, shard or unfreeze the model. Gradients that are assigned, or have a graph, stay plain."
                )

    def _quantize(self, param: Tensor, key: int) -> None:
        if self._is_first_gradient and not self._is_stopped:
            self._is_first_gradient = False
            self._examine_backward()
        shard = compat.local(param.grad)
        if self._is_stopped or not _is_plain_dense(shard) or shard.requires_grad:
            return
        compat.wait_for_offloaded(param.grad)
        if param.numel() >= MIN_QUANTIZED_SIZE:
            _set_gradient(param, access.new_gradient(shard, self._encoding, key))
        elif shard is not param.grad and shard.untyped_storage().nbytes() > shard.nbytes:
            # FSDP2 gives a layer's gradients one buffer, all of which a small one would keep alive.
            _set_gradient(param, shard.clone())

    def _examine_backward(self) -> None:
        has_new, self._has_new_parameters = self._has_new_parameters, False
        if has_new and (wrapper := compat.reducing_wrapper(self._sizes)):
            self._stop()
            warn_once(
                f"lowbit cannot quantize gradients under {wrapper}, which keeps plain buffers of its own for them. "
                "Training goes on with plain gradients. Use fully_shard to get the saving."
            )
        elif self._graphs.hold_most_of(self._sizes):
            warn_once(
                "torch.compile of the whole model computes all gradients before lowbit can quantize any, so the peak "
                "is no lower. Compile each block on its own."
            )


@functools.cache
def _quantizers() -> weakref.WeakKeyDictionary[nn.Module, GradientQuantizer]:
    """Those that are told of every optimizer's step, by their models."""
    register_optimizer_step_pre_hook(_before_any_step)
    return weakref.WeakKeyDictionary()


@compat.outside_compile
def _before_any_step(*_: Any) -> None:
    for model, quantizer in list(_quantizers().items()):
        quantizer._before_step(model)


class _Hook(NamedTuple):
    owner: GradientQuantizer
    key: int

    def __call__(self, param: Tensor) -> None:
        self.owner._quantize(param, self.key)


def _hook_of(param: Tensor) -> _Hook | None:
    return next((x for x in compat.gradient_hooks(param) if isinstance(x, _Hook) and not x.owner._is_stopped), None)


def _is_plain_dense(shard: Tensor | None) -> bool:
    return type(shard) is Tensor and shard.layout == torch.strided and shard.dtype in FLOAT_DTYPES


def _set_gradient(param: Any, shard: Tensor) -> None:
    param.grad = compat.dtensor_like(param.grad, shard, param.shape) if compat.is_dtensor(param.grad) else shard
