"""The kernel function around a rule: it reads the weight and the gradient, and rounds the new weight."""

from dataclasses import dataclass

from lowbit.ir import truncate
from lowbit.kernels.library.through_masters import read_weight, write_weight
from lowbit.kernels.trace import Slot, Trace
from lowbit.optim.step.rule import Rule


@dataclass(frozen=True)
class StepKernel:
    """Beside the rule's own scalars it reads `step`, and where it has a use for them `grad_multiplier` and `skip`."""

    rule: Rule
    multiplies_gradient: bool = False
    stochastic: bool = True
    can_skip: bool = False

    def __call__(
        self, trace: Trace, weight: Slot, grad: Slot, master_weight: Slot | None = None, **state: Slot
    ) -> None:
        if self.can_skip:
            trace.skip_if = trace.scalars.skip != 0.0
        gradient = grad.value * trace.scalars.grad_multiplier if self.multiplies_gradient else grad.value
        trace.noise.step = truncate(trace.scalars.step)  # unlike a job's own step, a scalar can live on the device
        trace.noise.mix_in(gradient)
        updated = self.rule.apply(trace, read_weight(weight, master_weight), gradient, **state)
        write_weight(trace, updated, weight, master_weight, self.stochastic)
