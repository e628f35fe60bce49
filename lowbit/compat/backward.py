"""What happens around a parameter's gradient."""

import gc
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_COMPILED_NODE = "CompiledFunctionBackward"


def gradient_hooks(param: Tensor) -> list[Any]:
    """Those that run once the gradient has been accumulated."""
    return list((param._post_accumulate_grad_hooks or {}).values())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def live_instances(classes: type | tuple[type, ...]) -> list[Any]:
    """This takes a while, so it is not for every step. It breaks a `tuple(generator)` in progress on another thread."""
    return [each for each in gc.get_objects() if issubclass(type(each), classes)]


def reducing_wrapper(param_ids: Collection[int]) -> str | None:
    """The class of a wrapper that averages these parameters' gradients only after their hooks have run.

    DDP leaves no mark on a parameter and has no registry, and a hook on `forward` could be bypassed.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    classes: list[type] = [torch.nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        classes.append(fsdp.FullyShardedDataParallel)
    if engine := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None):
        classes.append(engine)
    for wrapper in live_instances(tuple(classes)):
        if any(id(param) in param_ids for param in wrapper.parameters()):
            return type(wrapper).__name__
    return None


class CompiledGraphs:
    """A compiled graph returns all its gradients together, so no hook can free or shrink one of them early."""

    def __init__(self) -> None:
        self._examined = 0

    def hold_most_of(self, sizes: Mapping[int, int]) -> bool:
        """Whether one new graph does so for most of the elements. `sizes` is by each parameter's id."""
        bases = torch.autograd.function.BackwardCFunction.__subclasses__()
        classes = tuple([cls for cls in bases if cls.__name__ == _COMPILED_NODE])
        is_new, self._examined = len(classes) != self._examined, len(classes)
        for node in live_instances(classes) if is_new else ():  # a hook cannot ask which node made its gradient
            try:
                inputs = {id(getattr(edge, "variable", None)) for edge, _ in node.next_functions}
            except RuntimeError:  # its graph has been freed
                continue
            held = sorted(sizes[key] for key in inputs & sizes.keys())
            if 2 * sum(held[:-1]) > sum(sizes.values()):  # one whole gradient exists in any case
                return True
        return False
