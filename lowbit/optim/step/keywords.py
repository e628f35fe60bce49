"""The keywords that all of lowbit's own optimizers share."""

import inspect
from collections.abc import Mapping
from typing import Annotated, Any, TypedDict, get_args


class SharedOptions(TypedDict, total=False):
    """Keyword Args:
    maximize: Follow the gradient up, not down.
    state_format: "8bit", "fp8", "4bit" or "fp32", in place of the class's. Small tensors stay in FP32.
    state_formats: Formats for single keys of the state, as in `{"exp_avg_sq": "8bit"}`.
    block_size: How many values share their scales: a power of two from 16 to 4096.
    master_weight_bits: 32 updates an exact master and derives the weight from it. BF16 weights also take 24.
    bf16_stochastic_round: Round BF16 and FP16 weights stochastically, so that small updates add up.
    seed: Selects the rounding noise. PyTorch's generators are never used.
    offload: Keep state and masters in pinned host memory. The step still runs on the parameter's device.
    fused: True raises if the device has no fused kernel. False uses plain PyTorch.
    capturable: Keep the step count on the device, for CUDA graphs.
    foreach, differentiable: Accepted as in PyTorch, and refused if true.
    is_paged: bitsandbytes' name for `offload`. The `Paged` classes take only this one.
    min_8bit_size: Tensors with fewer elements stay in FP32. None stands for 4096.
    optim_bits: In a group, 32 or 8 sets its state's width. As a keyword it changes nothing, as in bitsandbytes.
    """

    # Each with its default.
    maximize: Annotated[bool, False]
    state_format: Annotated[str | None, None]
    state_formats: Annotated[dict[str, str] | None, None]
    block_size: Annotated[int | None, None]
    master_weight_bits: Annotated[int | None, None]
    bf16_stochastic_round: Annotated[bool, True]
    seed: Annotated[int, 0]
    offload: Annotated[bool, False]
    fused: Annotated[bool | None, None]
    foreach: Annotated[bool | None, None]
    capturable: Annotated[bool, False]
    differentiable: Annotated[bool, False]
    is_paged: Annotated[bool, False]
    min_8bit_size: Annotated[int | None, None]
    optim_bits: Annotated[int | None, None]


SHARED_DEFAULTS = {name: get_args(hint)[1] for name, hint in SharedOptions.__annotations__.items()}


def signature_of(cls: Any, defaults: Mapping[str, Any]) -> inspect.Signature:
    """The constructor's signature, with the shared keywords spelt out in place of `**options`."""
    _, *own = inspect.signature(cls.__init__).parameters.values()
    if own and own[-1].kind is inspect.Parameter.VAR_KEYWORD and own[-1].name == "options":
        own[-1:] = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=get_args(hint)[0]
            )
            for name, hint in SharedOptions.__annotations__.items()
            if name in defaults and all(name != each.name for each in own)
        ]
    return inspect.Signature(own)


def docstring_of(cls: Any) -> str:
    """The class's summary, its constructor's arguments, the shared ones, and then its example."""
    summary, _, example = inspect.cleandoc(cls.__doc__).partition("\n\n")
    own = next(text for base in cls.__mro__ if (text := vars(base).get("__init__", cls.__init__).__doc__))
    shared = inspect.cleandoc(SharedOptions.__doc__ or "").replace("\n", "\n    ")
    example = example or f"Example:\n    >>> optimizer = lowbit.optim.{cls.__name__}(model.parameters(), lr=1e-4)"
    return "\n\n".join([summary, inspect.cleandoc(own), shared, example])
