"""bitsandbytes' paged optimizers, with its defaults and its weight decay. Their state is in pinned host memory."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.optim.adam import AdamW8bit
from lowbit.optim.ademamix import AdEMAMix8bit
from lowbit.optim.fused import arguments_in
from lowbit.optim.lion import Lion8bit


class PagedAdam8bit(AdamW8bit):
    """`PagedAdamW8bit` with no decay by default. Unlike `Adam8bit`, it decays as AdamW does, as in bitsandbytes.

    Example:
        >>> optimizer = lowbit.optim.PagedAdam8bit(model.parameters(), lr=1e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        is_paged: bool = True,
        min_8bit_size: int | None = None,
        optim_bits: int | None = None,
    ) -> None:
        super().__init__(params, **arguments_in(locals()))


class PagedAdamW8bit(AdamW8bit):
    """`AdamW8bit` with its state in host memory.

    Example:
        >>> optimizer = lowbit.optim.PagedAdamW8bit(model.parameters(), lr=1e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        is_paged: bool = True,
        min_8bit_size: int | None = None,
        optim_bits: int | None = None,
    ) -> None:
        super().__init__(params, **arguments_in(locals()))


class PagedLion8bit(Lion8bit):
    """`Lion8bit` with its state in host memory.

    Example:
        >>> optimizer = lowbit.optim.PagedLion8bit(model.parameters(), lr=1e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        is_paged: bool = True,
        min_8bit_size: int | None = None,
        optim_bits: int | None = None,
    ) -> None:
        super().__init__(params, **arguments_in(locals()))


class PagedAdEMAMix8bit(AdEMAMix8bit):
    """`AdEMAMix8bit` with its state in host memory.

    Example:
        >>> optimizer = lowbit.optim.PagedAdEMAMix8bit(model.parameters(), lr=1e-4)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        state_format: str | None = None,
        state_formats: dict[str, str] | None = None,
        block_size: int | None = None,
        master_weight_bits: int | None = None,
        bf16_stochastic_round: bool = True,
        seed: int = 0,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        is_paged: bool = True,
        min_8bit_size: int | None = None,
        optim_bits: int | None = None,
    ) -> None:
        super().__init__(params, **arguments_in(locals()))
