"""`quantize_optimizer_`, and the class that it gives an optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch

from lowbit import compat
from lowbit.interrupts import deferring_interrupts
from lowbit.notices import warn_once
from lowbit.optim.converted.converted_store import ConvertedStore
from lowbit.optim.converted.recording.recorded_step import RecordedStep, recorders_of
from lowbit.optim.converted.routing import own_step
from lowbit.optim.converted.traits import GRANULARITIES, takes_closure, traits_of
from lowbit.optim.options import refusing_unknown_keywords, storage_options
from lowbit.optim.params import ParamRange, param_ranges, renew_seed
from lowbit.optim.state.param_state import is_plain_fp32
from lowbit.optim.state.placement import wait_for_offloaded_state
from lowbit.optim.step.base import LowBitOptimizer
from lowbit.optim.step.control import GradientControl
from lowbit.optim.step.driver import Step
from lowbit.optim.step.fused_step import FusedRange, fused_step

AnyOptimizer = TypeVar("AnyOptimizer", bound=torch.optim.Optimizer)


@refusing_unknown_keywords
def quantize_optimizer_(
    optimizer: AnyOptimizer,
    format: str,
    *,
    state_formats: dict[str, str] | None = None,
    block_size: int | None = None,
    master_weight_bits: int | None = None,
    bf16_stochastic_round: bool = True,
    seed: int = 0,
    offload: bool = False,
    granularity: str | None = None,
) -> AnyOptimizer:
    """Hold any optimizer's state in low bit from now on, and return the optimizer. If this raises, nothing changed.

    Args:
        optimizer: A `torch.optim.Optimizer`, fresh or in the middle of a run. Its hooks and schedulers go on working.
        format: "8bit", "fp8", "4bit" or "fp32". Small tensors stay in FP32.
        state_formats: Formats for single keys of the state, as in `{"exp_avg_sq": "8bit"}`.
        block_size: How many values share their scales: a power of two from 16 to 4096.
        master_weight_bits: 32 updates an exact master and derives the weight from it. BF16 weights also take 24.
        bf16_stochastic_round: Round BF16 and FP16 weights stochastically, so that small updates add up.
        seed: Selects the rounding noise.
        offload: Keep state and masters in pinned host memory. The step still runs on the parameter's device.
        granularity: lowbit calls `step` once, on proxies for all parameters. "parameter" promises that calling it for
            each on its own gives the same, as `step_in_backward` needs, and "chunk" that flat parts of one do. "all"
            shows it plain FP32 copies of everything at once, which saves no memory during the step.

    Example:
        >>> optimizer = lowbit.quantize_optimizer_(torch.optim.RMSprop(model.parameters()), "8bit")
    """
    original: type = type(optimizer)
    if not compat.is_initialised_optimizer(optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {original.__name__}. Convert before you wrap it.")
    if "state" not in vars(optimizer):
        raise TypeError(f"{original.__name__} only wraps another optimizer. Convert that one, before you wrap it.")
    if isinstance(optimizer, LowBitOptimizer):
        raise TypeError("This optimizer is low-bit already. To change its format, set 'state_format' in its groups.")
    if granularity not in (None, *GRANULARITIES):
        raise ValueError(f"granularity must be one of {GRANULARITIES}, not {granularity!r}.")
    options = storage_options(
        format, state_formats, block_size, master_weight_bits, bf16_stochastic_round, seed, offload
    )
    if not offload and "offload" in optimizer.defaults:  # the class's own option of that name
        del options["offload"]
    options["granularity"] = granularity or traits_of(original).granularity
    if taken := options.keys() & optimizer.defaults.keys():
        raise TypeError(f"{original.__name__} has its own options named {sorted(taken)}, so it cannot be converted.")

    before = [(each, dict(each)) for each in (optimizer.defaults, *optimizer.param_groups)]
    try:
        for each, own in before:
            each.update(options | own)
        store = ConvertedStore(optimizer, original)
        for chosen in param_ranges(optimizer):
            store.check_group(chosen.group)
            for ref in chosen.refs():
                if ref.param.requires_grad:
                    store.check_param(ref)
            renew_seed(chosen.group)
        states = store.converted_state()
        compat.change_optimizer_class(optimizer, _converted_class(original))
    except BaseException:
        for each, own in before:
            each.clear()
            each.update(own)
        raise
    for param, state in states.items():
        optimizer.state[param].update(state)
    return optimizer


class Converted(LowBitOptimizer):
    _lowbit_original: ClassVar[type[torch.optim.Optimizer]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_converted, (self._lowbit_original,), self.__getstate__()

    def _lowbit_store(self) -> ConvertedStore:
        return ConvertedStore(self, self._lowbit_original)

    def _lowbit_evaluate(self, closure: Callable[[], Any]) -> Any:
        """Some classes need the loss. They get it from a closure, which cannot be called again with new weights."""
        losses = [super()._lowbit_evaluate(closure)]

        def evaluated() -> Any:
            if not losses:
                raise TypeError(
                    f"{type(self).__name__} cannot run in low bit: it calls the model again while its step is under "
                    "way, when the model does not have the new weights yet. Use it as it is."
                )
            return losses.pop()

        vars(self)["_lowbit_closure"] = evaluated if takes_closure(self._lowbit_store().original) else None
        return losses[0]

    def _lowbit_method(self) -> str:
        store, recorders = self._lowbit_store(), recorders_of(self).values()
        if self._lowbit_is_fused():
            return super()._lowbit_method()
        large = [x for x in recorders if not x.is_small and store.granularity != "all"]
        if reasons := [recorder.why_eager for recorder in large if recorder.why_eager]:
            return f"on FP32 copies of a few parameters at a time, for {len(reasons)} of {len(large)}, as {reasons[-1]}"
        if large:
            return "as recorded kernels"
        shown = {
            "all": "all parameters at once",
            "parameter": "one parameter at a time",
            "chunk": "one chunk at a time",
        }
        granularity = store.granularity
        if granularity != "all" and (store.traits.granularity is None or not self.state):
            return "in a way that its next step will show"
        return f"on FP32 copies of {shown[str(granularity)]}, as {_why_shown(store)}"

    def _lowbit_is_fused(self) -> bool:
        return all(map(self._lowbit_store().fused_rule, self.param_groups))

    def _lowbit_update(self, step: Step, ranges: Sequence[ParamRange]) -> None:
        rules = [step.store.fused_rule(each.group) for each in ranges]
        rest = [each for each, rule in zip(ranges, rules) if not rule]
        step.check(ref for each in rest for ref in each.refs() if ref.param.grad is not None)
        fused_step(step, [FusedRange(each, rule) for each, rule in zip(ranges, rules) if rule])
        if rest and not step.is_skipped:
            own_step(step, rest, vars(self).pop("_lowbit_closure", None))
        for params, group, _ in ranges:
            state = next(filter(None, map(self.state.get, params)), None) if group["state_formats"] else None
            for key in group["state_formats"].keys() - state.keys() if state else ():
                warn_once(f"lowbit's state_formats names {key!r}, but the optimizer keeps no such state.")


def _why_shown(store: ConvertedStore) -> str:
    if store.granularity != store.traits.granularity:
        return "granularity says so"
    if not store.traits.is_recordable:
        return "its step is not elementwise"
    return "this is its first step, its state is small or in FP32, or it has fused=True or sparse gradients"


def _on_proxies(method: Callable[..., Any]) -> Callable[..., Any]:
    """Schedule-free optimizers move the weights in `train` and `eval`, and need them in FP32 there too."""

    @functools.wraps(method)
    def wrapped(self: Converted, *args: Any, **kwargs: Any) -> Any:
        ranges, call = param_ranges(self), functools.partial(method, self, *args, **kwargs)
        is_in_step = any(recorder.working_set for recorder in recorders_of(self).values())
        if is_in_step or not self.state or all(is_plain_fp32(compat.local(x)) for each in ranges for x in each.params):
            return call()
        with torch.no_grad(), deferring_interrupts():
            result = RecordedStep(Step(self._lowbit_store(), GradientControl()), is_step=False).call(
                call, self.param_groups, [each.refs() for each in ranges]
            )
        wait_for_offloaded_state(self)
        return result

    return wrapped


@functools.cache
def _converted_class(original: type) -> type[Converted]:
    # Python lets an object change its class only to one with the same memory layout, which the first base decides.
    # So an empty subclass of the original comes first. lowbit's classes still precede the original's methods.
    naming = {"__module__": __package__, "__doc__": original.__doc__}
    same_layout = type(original.__name__, (original,), naming)
    bases = (same_layout, Converted, LowBitOptimizer, original)
    methods = {name: _on_proxies(getattr(original, name)) for name in ("train", "eval") if hasattr(original, name)}
    return type(original.__name__, bases, naming | methods | {"_lowbit_original": original})


def _blank_converted(original: type) -> Converted:
    """Pickles of whole optimizers name this function, so its path must stay."""
    return object.__new__(_converted_class(original))


_blank_converted.__module__ = "lowbit.optim.converted"
