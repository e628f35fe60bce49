"""bitsandbytes' paged optimizers, with its defaults and its weight decay. Their state is in pinned host memory."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.optim.adam import AdamW8bit
from lowbit.optim.ademamix import AdEMAMix8bit
from lowbit.optim.lion import Lion8bit
from lowbit.optim.step.keywords import SHARED_DEFAULTS, SharedOptions

_PAGED = {name: value for name, value in SHARED_DEFAULTS.items() if name != "offload"} | {"is_paged": True}


class PagedAdam8bit(AdamW8bit):
    """`PagedAdamW8bit` with no decay by default. Unlike `Adam8bit`, it decays as AdamW does, as in bitsandbytes."""

    shared_defaults = _PAGED

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Unpack[SharedOptions],
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with its state in host memory."""

    shared_defaults = _PAGED


class PagedLion8bit(Lion8bit):
    """`Lion8bit` with its state in host memory."""

    shared_defaults = _PAGED


class PagedAdEMAMix8bit(AdEMAMix8bit):
    """`AdEMAMix8bit` with its state in host memory."""

    shared_defaults = _PAGED
