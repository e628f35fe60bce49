"""Sums over one rank's part of a parameter, from which `diagnose` makes its figures. Nothing here changes a run."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.layout import Layout
from lowbit.kernels.chunks import chunk_size, slabs_of
from lowbit.kernels.library.conversions import FLOAT_DTYPES, convert, decode
from lowbit.kernels.packed import Packed
from lowbit.optim.params import Group
from lowbit.optim.state.spec import MASTER
from lowbit.tensor import QuantizedTensor, access

_GOLDEN_RATIO = 0.6180339887
_SAMPLE = 1 << 16  # elements of each slab from which the gaps between levels are measured
_MOMENTA = ("exp_avg", "momentum_buffer")


def sums_of(param: Tensor, state: dict[str, Any], group: Group | None, family: str | None) -> Counter[str]:
    weight, sums = torch.atleast_1d(compat.local(param).detach()), Counter[str]()
    held = {key: compat.local(x) for key, x in state.items() if isinstance(x, Tensor) and x.is_floating_point()}
    held = {key: torch.atleast_1d(x) for key, x in held.items() if x.layout == torch.strided and key != "step"}
    gradient = compat.local(param.grad)
    others = {"weight": weight, **held, **({"gradient": gradient} if gradient is not None else {})}
    for name, tensor in others.items():
        tensor = torch.atleast_1d(tensor.coalesce().values() if tensor.is_sparse else tensor)
        for rows in slabs_of(tensor, chunk_size(weight.device)):
            values = _values(tensor[rows], weight.device)
            sums[f"not finite:{name}"] += int(values.numel() - values.isfinite().sum())
            if name in _MOMENTA and isinstance(tensor, QuantizedTensor):
                sums.update(_ends_of(values, tensor, _values(held.get("exp_avg_sq", tensor)[rows], weight.device)))
    for rows in slabs_of(weight, chunk_size(weight.device)) if weight.dtype in FLOAT_DTYPES else ():
        sums.update(_weight_sums(weight[rows]))
        own = {
            key: _values(x[rows], weight.device) for key, x in held.items() if x.shape == weight.shape and key != MASTER
        }
        if group is not None and (update := _update(own, group, family, float(state.get("step", 0)))) is not None:
            update = update.nan_to_num_(0, 0, 0)
            sums.update({"updated": update.numel(), "update": float(update.abs().sum()), "update²": _square(update)})
    return sums


def _values(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.dequantize(torch.float32) if isinstance(tensor, QuantizedTensor) else tensor.float()).to(device)


def _square(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).norm().double().square())


def _weight_sums(weight: Tensor) -> dict[str, float]:
    """The gaps between levels are found by rounding values near the weights', whose error is a gap over √12."""
    if not weight.numel():
        return {}
    exact = access.exact_values(weight).float() if isinstance(weight, QuantizedTensor) else weight.float()
    sample = exact[slabs_of(exact, _SAMPLE)[0]].nan_to_num(0, 0, 0)
    offsets = (torch.arange(sample.numel(), device=sample.device).view(sample.shape) * _GOLDEN_RATIO).frac()
    near, share = sample * (0.8 + 0.4 * offsets), exact.numel() / sample.numel()
    sums = {"elements": exact.numel(), "weight²": _square(exact)}
    if not isinstance(weight, QuantizedTensor):
        error = _square(near.to(weight.dtype) - near) * share
        return sums | {"served error²": error, "stored error²": error}
    for name, encoding in zip(("served error²", "stored error²"), access.encodings_of(weight)):
        convert(packed := Packed.zeros(encoding, Layout.of(near.shape), near.device), near)
        sums[name] = _square(decode(packed, torch.float32).view(near.shape) - near) * share
    return sums


def _ends_of(momentum: Tensor, stored: QuantizedTensor, second: Tensor) -> dict[str, int]:
    """Zero, or a block's largest magnitude. Elements that have never had a gradient do not count."""
    size, columns = stored.block_size, Layout.of(momentum.shape).columns
    sizes, is_live = (
        torch.nn.functional.pad(x.reshape(-1, columns), (0, -columns % size)).view(-1, size)
        for x in (momentum.abs(), second != 0)
    )
    is_at_an_end = (sizes == 0) | (sizes == sizes.amax(1, keepdim=True))
    return {
        "live": int(is_live.sum()),
        "at ends": int((is_at_an_end & is_live).sum()),
        "zero": int(((sizes == 0) & is_live).sum()),
    }


def _update(state: dict[str, Tensor], group: Group, family: str | None, step: float) -> Tensor | None:
    """The step that the state asks for, over the learning rate. None if the optimizer's rule is not known."""
    if {"exp_avg", "exp_avg_sq"} <= state.keys() and step and len(group.get("betas", ())) >= 2:
        first, second = (1 - float(beta) ** step for beta in group["betas"][:2])
        eps = group["eps"] if isinstance(group.get("eps"), float) else 1e-8
        return state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + eps)
    if family == "Lion" and "exp_avg" in state:
        return torch.ones_like(state["exp_avg"])
    return state["momentum_buffer"].clone() if family == "SGD" and "momentum_buffer" in state else None
