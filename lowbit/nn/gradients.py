"""Replaces each large gradient with a quantized one as soon as it is complete."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit import compat
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE, gradient_encoding
from lowbit.formats.codec import Encoding
from lowbit.formats.noise import noise_key
from lowbit.gradient_hooks import GradientHooks
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.notices import warn_once
from lowbit.tensor import QuantizedGradient, access
from lowbit.tensor.transposed import transposition_of

_FEATURE = "quantize_gradients_"


def quantize_gradients_(
    model: nn.Module, format: str = "8bit", *, block_size: int | None = None, seed: int = 0, communicate: bool = False
) -> GradientQuantizer:
    """Hold the model's gradients in about one byte each from now on. The training loop can stay as it is.

    Accumulation adds in FP32 and rounds without bias. Gradients of under 4096 elements stay plain.

    Args:
        model: The module. It may be moved or sharded later, unless you pass `communicate`.
        format: "8bit".
        block_size: How many values share a scale: a power of two from 16 to 4096.
        seed: Selects the rounding noise.
        communicate: Also send them between ranks in 8 bits, under FSDP2, HSDP or DistributedDataParallel. Under that
            last one they only travel so, and are held plain.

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
    if not isinstance(communicate, bool):
        raise TypeError(f"communicate must be True or False, not {communicate!r}.")
    if quantizes_gradients(model):
        raise RuntimeError("This model's gradients are quantized already. Call remove() on the earlier handle.")
    return GradientQuantizer(model, encoding, seed, communicate)


def quantizes_gradients(model: nn.Module) -> bool:
    return any(map(_quantizer_of, model.parameters()))


def gradient_to_come(param: Tensor) -> Tensor:
    """This rank's part of the gradient as it will be held, on the meta device."""
    shard, quantizer = compat.local(param), _quantizer_of(param)
    if quantizer is None or quantizer._only_communicates or param.numel() < MIN_QUANTIZED_SIZE:
        return torch.empty(shard.shape, dtype=getattr(param, "grad_dtype", None) or param.dtype, device="meta")
    return access.zeros(QuantizedGradient, quantizer._encoding, shard.shape, "meta")


class GradientQuantizer:
    """The handle that `quantize_gradients_` returns.

    The parameters' hooks hold it, and Python's garbage collector cannot see through those. So it holds no parameter.
    """

    def __init__(self, model: nn.Module, encoding: Encoding, seed: int, communicate: bool = False) -> None:
        self._communication = _communication_for(model, encoding, seed) if communicate else None
        self._only_communicates = bool(self._communication and self._communication.is_ddp)
        self._model, self._encoding, self._seed = weakref.ref(model), encoding, seed
        self._hooks = GradientHooks(_FEATURE, self._quantize)
        self._positions: dict[int, int] = {}  # by each watched parameter's id
        self._is_first_gradient, self._has_stepped = True, False
        if not any(param.numel() >= MIN_QUANTIZED_SIZE for param in self._watch(model)):
            warn_once(
                "lowbit.quantize_gradients_ has nothing to do: no trainable parameter is float32, bfloat16 or float16 "
                f"and has {MIN_QUANTIZED_SIZE} elements or more."
            )
        _quantizers()[model] = self
        self._forward_hook = model.register_forward_pre_hook(_BeforeForward(weakref.ref(self)))

    def remove(self) -> None:
        """Go back to plain gradients. Those that exist now are decoded."""
        self._stop()
        for param in model.parameters() if (model := self._model()) is not None else ():
            if isinstance(shard := compat.local(param.grad), QuantizedGradient):
                _set_gradient(param, shard.dequantize())

    def _stop(self) -> None:
        self._hooks.remove()
        self._forward_hook.remove()
        self._positions = {}
        if self._communication:
            self._communication.remove()
        if (model := self._model()) is not None and _quantizers().get(model) is self:
            del _quantizers()[model]

    def _watch(self, model: nn.Module) -> list[Tensor]:
        watched: dict[int, Tensor] = {
            position: param
            for position, param in enumerate(compat.sharded_parameters(model))
            if not nn.parameter.is_lazy(param) and param.requires_grad and param.dtype in FLOAT_DTYPES
        }
        self._positions |= {id(param): position for position, param in watched.items()}
        self._hooks.watch(watched.values(), takes_over=False)
        return list(watched.values())

    def _before_step(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Unfreezing or replacing parameters during a run leaves them without hooks, and nothing else would notice."""
        params = (param for group in optimizer.param_groups for param in group["params"])
        is_settled = self._has_stepped and not any(map(self._is_missed, params))
        self._is_first_gradient = self._has_stepped = True
        if self._communication:
            self._communication.start_step()
        for param in () if self._only_communicates or is_settled else self._watch(model):
            if param.numel() >= MIN_QUANTIZED_SIZE and _is_plain_dense(compat.local(param.grad)):
                warn_once(
                    "lowbit found a gradient unquantized at the optimizer's step. Call quantize_gradients_ after you "
                    "unfreeze or replace parameters. Gradients that are assigned, or have a graph, stay plain."
                )

    def _is_missed(self, param: Tensor) -> bool:
        if id(param) not in self._positions or not compat.gradient_hooks(param):
            return param.requires_grad
        return type(compat.local(param.grad)) is Tensor and param.numel() >= MIN_QUANTIZED_SIZE

    def _quantize(self, param: Tensor) -> None:
        if self._only_communicates:
            return
        if self._is_first_gradient:
            self._is_first_gradient = False
            self._examine_backward()
        shard = compat.local(param.grad)
        if id(param) not in self._positions or not _is_plain_dense(shard) or shard.requires_grad:
            return
        compat.wait_for_offloaded(param.grad)
        if param.numel() >= MIN_QUANTIZED_SIZE:
            key = noise_key(self._seed, "gradient", self._positions[id(param)])
            encoding = self._encoding._replace(transposed=transposition_of(param))
            _set_gradient(param, access.new_gradient(shard, encoding, key))
        elif shard is not param.grad and shard.untyped_storage().nbytes() > shard.nbytes:
            # FSDP2 gives a layer's gradients one buffer, all of which a small one would keep alive.
            _set_gradient(param, shard.clone())

    def _examine_backward(self) -> None:
        if wrapper := self._hooks.reducing_wrapper():
            self._stop()
            if wrapper == "DeepSpeedEngine":
                raise RuntimeError("DeepSpeed keeps the gradients, so quantize_gradients_ cannot act. Leave it out.")
            warn_once(
                f"lowbit cannot quantize gradients under {wrapper}, which keeps plain buffers of its own for them. "
                "Training goes on with plain gradients. Use fully_shard to get the saving."
            )
        else:
            self._hooks.warn_if_compiled_whole()


class _BeforeForward:
    """Until the first step, it finds the new parameters of a model that has been sharded or prepared meanwhile."""

    def __init__(self, quantizer: Callable[[], GradientQuantizer | None] = lambda: None) -> None:
        self._quantizer = quantizer

    def __call__(self, model: nn.Module, args: Any) -> None:
        quantizer = None if torch.compiler.is_compiling() else self._quantizer()
        if quantizer and not (quantizer._has_stepped or quantizer._only_communicates):
            quantizer._watch(model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has plain gradients. Pickles of whole models name this class."""
        return _BeforeForward, ()


def _communication_for(model: nn.Module, encoding: Encoding, seed: int) -> Any:
    from lowbit.nn.communication import Communication  # some builds of PyTorch have no torch.distributed

    return Communication(model, encoding, seed)


@functools.cache
def _quantizers() -> weakref.WeakKeyDictionary[nn.Module, GradientQuantizer]:
    """Those that are told of every optimizer's step, by their models."""
    register_optimizer_step_pre_hook(_before_any_step)
    return weakref.WeakKeyDictionary()


@compat.outside_compile
def _before_any_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for model, quantizer in list(_quantizers().items()):
        with compat.without_subclass_functions():
            quantizer._before_step(model, optimizer)


def _quantizer_of(param: Tensor) -> GradientQuantizer | None:
    hooks: Any = GradientHooks.of(_FEATURE, param)
    return hooks and hooks.on_gradient.__self__


def _is_plain_dense(shard: Tensor | None) -> bool:
    return type(shard) is Tensor and shard.layout == torch.strided and shard.dtype in FLOAT_DTYPES


def _set_gradient(param: Any, shard: Tensor) -> None:
    param.grad = compat.dtensor_like(param.grad, shard, param.shape) if compat.is_dtensor(param.grad) else shard
