"""Where a proxy's values are stored between steps: in the weight, the gradient or one tensor of state.

In a trial nothing is changed in place, so that the step can still be given up.
"""

from typing import Any

from torch import Tensor

from lowbit import compat
from lowbit.kernels.job import Operand
from lowbit.optim.state.param_state import ParamState, is_plain_fp32
from lowbit.tensor import QuantizedTensor, access


class WeightLocation:
    def __init__(self, source: ParamState, is_trial: bool) -> None:
        self.source, self._copies = source, is_trial and is_plain_fp32(source.weight)

    def read(self) -> Tensor:
        return self.source.read_weight().clone() if self._copies else self.source.read_weight()

    def write(self, values: Tensor) -> None:
        self.source.write_weight(values.reshape(self.source.weight.shape))


class GradientLocation:
    def __init__(self, source: ParamState, multiplier: float | None, is_trial: bool) -> None:
        self._is_trial = is_trial
        self.source, self.multiplier, self.shard = source, multiplier, compat.local(source.ref.param.grad)

    @property
    def shows_changes(self) -> bool:
        """Whether what the class does to the gradient is still there after the step, as it is without lowbit."""
        return is_plain_fp32(self.shard) and self.multiplier is None and compat.is_writable(self.shard)

    def read(self) -> Tensor:
        values = self.source.read(self.shard)
        if self.multiplier is not None:
            return values * self.multiplier
        return values.clone() if self._is_trial and is_plain_fp32(self.shard) else values

    def write(self, values: Tensor) -> None:
        if compat.is_writable(self.shard) and self.multiplier is None:
            self.shard.copy_(values)
        else:  # a scaled FP16 gradient may not fit its dtype once it is unscaled
            self.shard, self.multiplier = values, None


class StateLocation:
    def __init__(self, source: ParamState, key: Any, model: Tensor, is_stored: bool) -> None:
        """`model` is the stored tensor, or else has its shape and sharding. This does not keep a proxy alive."""
        self.source, self.key, self.numel = source, key, model.numel()
        self.shape, self.tensor = compat.local(model).shape, model if is_stored else None
        self._wrap = compat.rewrapper(model)
        # Whether it may be a copy of the weights. A tensor that was quantized in an earlier step is none.
        self.needs_format_check = not isinstance(compat.local(source.stored.get(key)), QuantizedTensor)

    @property
    def is_ready(self) -> bool:
        """Whether a kernel can store it as it is held now."""
        return self.source.is_held_right(self.key, self.tensor, self.numel)

    @property
    def is_settled(self) -> bool:
        """State that was first rounded earlier in this step may yet turn out to be a copy of the weights."""
        return self.is_ready and not (
            self.needs_format_check and isinstance(compat.local(self.tensor), QuantizedTensor)
        )

    @property
    def operand(self) -> Operand:
        return access.operand_of(compat.local(self.tensor))

    def read(self) -> Tensor:
        return self.source.read(compat.local(self.tensor))

    def write(self, values: Tensor) -> None:
        if not self.is_ready:
            self.tensor = self._wrap(self.source.new_state(self.key, self.shape, self.numel))
        self.source.stored[self.key] = self.tensor
        self.source.write_state(self.key, values.reshape(self.shape))
