"""What happens when an aten operator meets a proxy: it is recorded, makes a view, or runs on real values."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.tensor.ops.fallback import one_at_a_time
from lowbit.tracing.formulas import COMPARISONS, FACTORIES, FORMULAS, POWERS
from lowbit.tracing.proxy import Proxy
from lowbit.tracing.tape import Buffer, Entry, needs_no_values, placeholder

aten = torch.ops.aten
Arguments = dict[str, Any]

_USUAL_OPTIONS: dict[str, list[Any]] = {
    "layout": [torch.strided],
    "pin_memory": [False],
    "non_blocking": [False, True],
    "memory_format": [torch.preserve_format, torch.contiguous_format],
}
_SINGLE_FORMS = {"maximum": "clamp_min", "minimum": "clamp_max"}  # these take a number too


@functools.cache
def handler_for(op: compat.Op) -> Callable[[compat.Op, Any, Arguments], Any]:
    name = op.overloadpacket.__name__
    if op in (aten.detach.default, aten.alias.default):
        return lambda op, args, kwargs: args[0].alias()
    if compat.is_composite(op):
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        return _reshape_in_place
    if compat.is_view(op):
        return _view
    if name.startswith(("_foreach_", "_fused_")) and (name.endswith("_") or not compat.may_write(op)):
        return _each
    if op.namespace == "aten" and name.removesuffix("_") in FORMULAS and not op.__name__.endswith("_mode"):
        return functools.partial(_record, name.removesuffix("_"), name.endswith("_"))
    return _run


def _record(name: str, is_in_place: bool, op: compat.Op, args: Any, kwargs: Arguments) -> Any:
    """Only whole tensors of one parameter, and numbers. Any other tensor could change before the tape runs."""
    written, buffers = kwargs.get("out", args[0] if is_in_place else None), []
    for each in args if name in FACTORIES else (*args, *kwargs.values()):
        if isinstance(each, Proxy) and each.is_whole:
            buffers.append(each.buffer)
        elif not _is_number(each):
            return _run(op, args, kwargs)
    recorder = buffers[0].recorder if buffers else None
    is_writable = written is None or (isinstance(written, Proxy) and written.buffer.dtype is torch.float32)
    dtype = (
        recorder
        and is_writable
        and recorder.can_record(buffers)
        and _result_dtype(name, buffers, args, kwargs, recorder.device)
    )
    if not (recorder and dtype):
        return _run(op, args, kwargs)
    target = Buffer(recorder, recorder.shape, dtype) if written is None else written.buffer
    noted = {key: _noted(each) for key, each in kwargs.items()}
    recorder.tape.append(Entry(op, list(map(_noted, args)), noted, target, [*buffers, target]))
    return Proxy(target, recorder.device) if written is None else written


def _result_dtype(name: str, buffers: list[Buffer], args: Any, kwargs: Arguments, device: torch.device) -> Any:
    """FP32 or bool, or None if a kernel would not compute what the operator does."""
    dtypes = {buffer.dtype for buffer in buffers}
    if not dtypes <= {torch.float32, torch.bool}:
        return None
    if name in FACTORIES:
        usual: dict[str, list[Any]] = _USUAL_OPTIONS | {"dtype": [torch.float32], "device": [device]}
        is_usual = all(value is None or value in usual.get(key, ()) for key, value in kwargs.items())
        return torch.float32 if is_usual and (kwargs.get("dtype") or buffers[0].dtype) == torch.float32 else None
    if torch.float32 not in dtypes or (name == "pow" and (isinstance(args[1], Tensor) or args[1] not in POWERS)):
        return None
    return torch.bool if name in COMPARISONS else torch.float32


def _is_number(value: Any) -> bool:
    if type(value) is Tensor:  # reading one on a device would wait for it
        return value.is_cpu and not value.is_complex() and (value.shape == () or _is_single_fp32(value))
    return value is None or isinstance(value, int | float)


def _is_single_fp32(value: Tensor) -> bool:
    return value.shape == (1,) and value.dtype == torch.float32


def _noted(value: Any) -> Any:
    return value.buffer if isinstance(value, Proxy) else value.clone() if isinstance(value, Tensor) else value


def _run(op: compat.Op, args: Any, kwargs: Arguments) -> Any:
    proxies = {id(each): each for each in compat.tensors_in((args, kwargs)) if isinstance(each, Proxy)}
    recorders = [each.buffer.recorder for each in proxies.values() if each.buffer.recorder]
    if needs_no_values(op):
        reals = {key: _placeholder_like(each) for key, each in proxies.items()}
    else:
        for recorder in recorders:
            recorder.stop_recording(f"it uses {op}", beside=recorders)
        reals = {key: each.materialised() for key, each in proxies.items()}
    real_args, real_kwargs = compat.map_tensors(lambda each: reals.get(id(each), each), (args, kwargs))
    result = op(*real_args, **real_kwargs)
    for each in compat.tensors_in(compat.written_arguments(op, args, kwargs)) if compat.may_write(op) else ():
        if isinstance(each, Proxy):
            if reals[id(each)].shape != each.shape:
                raise ValueError(f"{op} cannot resize a converted optimizer's tensor. Give it one of the right shape.")
            each.buffer.is_changed = True
    originals: dict[int, Tensor] = {id(real): proxies[key] for key, real in reals.items()}
    originals |= {id(each): each for each in compat.tensors_in((args, kwargs))}

    def shown(tensor: Tensor) -> Tensor:
        """A result of a parameter's size may become state, which can be rounded early only behind a proxy."""
        if id(tensor) in originals:
            return originals[id(tensor)]
        recorder = next((each for each in recorders if math.prod(each.shape) == tensor.numel() > 1), None)
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
        if not (recorder and is_plain and tensor.is_floating_point() and tensor.device == recorder.device):
            return tensor
        return (
            tensor
            if op.namespace != "aten"
            else Proxy(Buffer(recorder, tensor.shape, tensor.dtype, real=tensor), tensor.device)
        )

    return compat.map_tensors(shown, result)


def _placeholder_like(tensor: Proxy) -> Tensor:
    if tensor.is_contiguous():
        return placeholder(tensor.shape, tensor.dtype, tensor.device)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _each(op: compat.Op, args: Any, kwargs: Arguments) -> list[Tensor] | None:
    """One parameter at a time, so that each has a tape of its own."""
    full_name = op.overloadpacket.__name__.removeprefix("_foreach_")
    name, results = full_name.removesuffix("_"), list[Tensor]()
    for own_args, own_kwargs in one_at_a_time(op, args, kwargs):
        is_fp32 = isinstance(own_args[0], list | tuple) and own_args[0][0].dtype == torch.float32
        if name not in FORMULAS or name in FACTORIES or not is_fp32:  # in 16 bits the two forms round differently
            results += _run(op, own_args, own_kwargs) or []
            continue
        items = [each[0] if isinstance(each, list | tuple) else each for each in own_args]
        if name in ("addcmul", "addcdiv") and len(items) == 4:
            own_kwargs["value"] = float(items.pop())
        results.append(getattr(aten, full_name.replace(name, _SINGLE_FORMS.get(name, name)))(*items, **own_kwargs))
    if not full_name.endswith("_"):
        return results
    compat.bump_versions(list(args[0]))  # autograd counts no write by an operator that returns nothing
    return None


def _view(op: compat.Op, args: Any, kwargs: Arguments) -> Any:
    tensor = args[0]
    if not isinstance(tensor, Proxy):
        return _run(op, args, kwargs)

    def shaped_like(model: Tensor) -> Tensor:
        return Proxy(tensor.buffer, tensor.device, model.shape, model.stride(), int(model.storage_offset()))

    models = op(_on_meta(tensor), *args[1:], **kwargs)
    if all(model.dtype == tensor.dtype and not model.is_neg() for model in compat.tensors_in(models)):
        return compat.map_tensors(shaped_like, models)
    if tensor.buffer.recorder:
        tensor.buffer.recorder.pin(tensor.buffer, f"it uses {op}")
    return op(tensor.materialised(), *args[1:], **kwargs)


def _reshape_in_place(op: compat.Op, args: Any, kwargs: Arguments) -> Tensor:
    tensor = args[0]
    if not isinstance(tensor, Proxy):
        return op(
            *compat.map_tensors(lambda x: x.materialised().clone() if isinstance(x, Proxy) else x, args), **kwargs
        )
    if op.overloadpacket is aten.set_ and len(args) == 2 and isinstance(args[1], Tensor):
        tensor.data = args[1]
    elif op.overloadpacket is aten.set_ or (op.overloadpacket is aten.resize_ and math.prod(args[1]) > tensor.numel()):
        raise NotImplementedError(f"{op} cannot give a converted optimizer's tensor other memory.")
    else:
        model = op(_on_meta(tensor), *args[1:], **kwargs)
        tensor.data = Proxy(tensor.buffer, tensor.device, model.shape, model.stride(), int(model.storage_offset()))
    return tensor


def _on_meta(tensor: Proxy) -> Tensor:
    """PyTorch itself works out the view."""
    storage = torch.empty(tensor.buffer.shape, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


Proxy.handler_for = handler_for
