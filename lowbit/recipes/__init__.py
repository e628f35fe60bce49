"""The recipes that lowbit recommends, apart from any trainer."""

from __future__ import annotations

import logging
import sys
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.conversion import quantize_
from lowbit.formats.catalog import MIN_QUANTIZED_SIZE
from lowbit.kernels.library.conversions import FLOAT_DTYPES
from lowbit.nn import filters
from lowbit.nn.convert import choose_weights
from lowbit.notices import warn_once
from lowbit.optim.converted import quantize_optimizer_
from lowbit.optim.counterparts import counterpart_of
from lowbit.optim.hooks.backward import can_step_alone
from lowbit.optim.params import param_refs
from lowbit.optim.step.base import LowBitOptimizer
from lowbit.optim.step.offloaded_gradients import HostGradients, host_gradients_of
from lowbit.tensor import QuantizedWeight, access


class Recipe(NamedTuple):
    name: str
    state: str = "4bit"
    master_weight_bits: int | None = None
    weights: str | None = None
    gradients: str | None = None
    offloads: bool = False  # state, residuals and accumulated gradients are on the host
    needs_adapter: bool = False

    def check(self, model: nn.Module) -> None:
        if self.needs_adapter and not trains_adapter(model):
            raise ValueError(
                f'"{self.name}" trains an adapter, and this model has none. Before you build the trainer, add: '
                'model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))'
            )
        is_packed = any(x.element_size() == 1 or not x.is_floating_point() for x in model.parameters())
        if is_packed and hasattr(model, "hf_quantizer") and not trains_adapter(model):
            raise ValueError(
                "Another library holds this model's quantized weights, so they would not train. Load it with "
                "model = lowbit.load_pretrained(name), and give the trainer that model."
            )

    def for_model(self, model: nn.Module) -> Recipe:
        """An adapter's state is small in any format, so it gets the more accurate one. Small gradients stay plain."""
        has_large = any(x.requires_grad and x.numel() >= MIN_QUANTIZED_SIZE for x in model.parameters())
        state = "8bit" if trains_adapter(model) else self.state
        return self._replace(state=state, gradients=self.gradients if has_large else None)

    def weights_of(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Those to quantize. A model that is quantized already keeps its format.

        Frozen weights are saved with the trained ones and must not change, except under an adapter.
        """
        params = list(model.parameters())
        if self.weights and any(map(compat.is_dtensor, params)) and not any(map(_is_quantized, params)):
            warn_once(
                f'lowbit cannot quantize a model that is sharded already, so "{self.name}" leaves its weights plain. '
                f"Load it with load_pretrained(..., format={self.weights!r}, mesh=...)."
            )
        if not self.weights or not all(compat.is_transparent(type(x)) and x.dtype in FLOAT_DTYPES for x in params):
            return {}
        choice = (filters.matrices, 4) if self.needs_adapter else (_matrices_and_embeddings, 12)
        chosen, is_adapted = choose_weights(model, *choice), trains_adapter(model)
        heads = filters.heads_of(model) if "cut_cross_entropy" in sys.modules else ()  # its kernels read their memory
        plain = {x for head in heads for x in head.parameters()} | {x for x in params if x.numel() < MIN_QUANTIZED_SIZE}
        named = model.named_parameters(remove_duplicate=False)
        plain |= {x for name, x in named if not compat.ADAPTER_NAMES.isdisjoint(name.split("."))}
        return {name: x for name, x in chosen.items() if x.requires_grad != is_adapted and x not in plain}

    def quantize_weights(self, model: nn.Module, weights: dict[str, nn.Parameter]) -> None:
        chosen = set(weights.values())
        if self.weights and chosen:
            quantize_(
                model, self.weights, lambda module, _: not chosen.isdisjoint(filters.own_weights(module).values())
            )

    def convert(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """The same algorithm with the same groups. Only another library's low-bit optimizer is replaced."""
        optimizer = self._in_low_bit(optimizer)
        for group in (optimizer.defaults, *optimizer.param_groups) if self.offloads else ():
            group["offload"] = True
        return optimizer

    def offload_gradients(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns whether they are on the host. From there they are stepped one at a time."""
        if not self.offloads or host_gradients_of(optimizer):
            return self.offloads
        if can_step_alone(optimizer):
            HostGradients(optimizer, MIN_QUANTIZED_SIZE)
            return True
        warn_once(
            f"lowbit cannot tell whether {type(optimizer).__name__} treats each parameter on its own, so gradients "
            "stay on the device, at one byte each. If it does, give the trainer "
            "lowbit.quantize_optimizer_(optimizer, '4bit', granularity='parameter')."
        )
        return False

    def _in_low_bit(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        if isinstance(optimizer, LowBitOptimizer):
            return optimizer
        for ref in param_refs(optimizer) if self.master_weight_bits else ():
            if isinstance(weight := compat.local(ref.param), QuantizedWeight) and ref.param.requires_grad:
                access.start_residual(weight)  # which a new master starts from
        if counterpart := counterpart_of(optimizer, self.state, self.master_weight_bits):
            return counterpart
        return quantize_optimizer_(optimizer, self.state, master_weight_bits=self.master_weight_bits)


RECIPES = {
    each.name: each
    for each in (
        Recipe("safest", master_weight_bits=32),
        Recipe("balanced"),
        Recipe("smallest", weights="int12", gradients="8bit"),
        Recipe("offload", weights="int8", gradients="8bit", offloads=True),
        Recipe("qlora", state="8bit", weights="nf4", gradients="8bit", needs_adapter=True),
    )
}
AUTO = Recipe("auto")  # stands for the safest that fits, which is chosen when a Trainer starts
NAMES = (*RECIPES, AUTO.name)


def recipe_named(name: str) -> Recipe:
    if not isinstance(name, str) or (key := name.strip().lower()) not in NAMES:
        raise ValueError(f"Unknown recipe {name!r}. Choose one of {', '.join(map(repr, NAMES))}.")
    return RECIPES.get(key, AUTO)


def trains_adapter(model: nn.Module) -> bool:
    return any(hasattr(module, compat.ADAPTER_MARK) for module in model.modules())


def _is_quantized(weight: Tensor) -> bool:
    return isinstance(compat.local(weight), QuantizedWeight)


def _matrices_and_embeddings(module: nn.Module, name: str) -> bool:
    is_table = isinstance(module, nn.Embedding) and not module.sparse and module.max_norm is None
    return filters.matrices(module, name) or is_table


def log_choices(recipe: Recipe, model: nn.Module, optimizer: torch.optim.Optimizer, gradients: str) -> None:
    """As a warning, since by default neither Python nor the trainers show any lower level."""
    sizes: Counter[str] = Counter()
    for param in model.parameters():
        sizes[access.format_of(compat.local(param))] += param.numel()
    shares = {name: size / sizes.total() for name, size in sizes.most_common()}
    weights = ", ".join(f"{share:.0%} {name}" for name, share in shares.items() if share >= 0.005)
    group = optimizer.param_groups[0]
    options = [f"{name}={group[name]}" for name in ("betas", "eps", "weight_decay") if name in group]
    state = f"{group['state_format']} state" + " and master weights" * bool(group["master_weight_bits"])
    state += " on the host" * recipe.offloads
    logging.getLogger("lowbit").warning(
        f'lowbit applied the recipe "{recipe.name}".\n  Weights: {weights}\n  Gradients: {gradients}\n'
        f"  Optimizer: {type(optimizer).__name__} with {state}, "
        + ", ".join([f"lr={group.get('initial_lr', group.get('lr'))}", *options])
    )
