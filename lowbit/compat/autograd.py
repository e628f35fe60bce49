"""What happens around a parameter's gradient."""

import gc
import sys
import weakref
from collections.abc import Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor

_COMPILED_NODE = "CompiledFunctionBackward"


def gradient_hooks(param: Tensor) -> list[Any]:
    """Those that run once the gradient has been accumulated."""
    return list((param._post_accumulate_grad_hooks or {}).values())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def reducing_wrappers(param_ids: Collection[int]) -> list[Any]:
    """The wrappers that average these parameters' gradients only after their hooks have run.

    DDP leaves no mark on a parameter and has no registry, and a hook on `forward` could be bypassed. So this searches
    all live objects. That takes a while, and breaks a `tuple(generator)` in progress on another thread.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return []
    classes: list[type] = [torch.nn.parallel.DistributedDataParallel]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        classes.append(fsdp.FullyShardedDataParallel)
    if engine := getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None):
        classes.append(engine)
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), tuple(classes))]
    return [each for each in wrappers if any(id(param) in param_ids for param in each.parameters())]


_compiled_nodes: weakref.WeakSet[Any] = weakref.WeakSet()


def _note_node(node: Any) -> None:
    _compiled_nodes.add(node)


class CompiledGraphs:
    """A compiled graph returns all its gradients together, so no hook can free or shrink one of them early."""

    def __init__(self) -> None:
        self._examined: set[type] = set()

    def hold_most_of(self, sizes: Mapping[int, int]) -> bool:
        """Whether a graph does so for most of the elements, from its second pass on. `sizes` is by parameter's id."""
        for cls in torch.autograd.function.BackwardCFunction.__subclasses__():
            if cls.__name__ == _COMPILED_NODE and cls.__init__ is not _note_node:
                cast(Any, cls).__init__ = _note_node  # a hook cannot ask which node made its gradient
        for node in [each for each in _compiled_nodes if type(each) not in self._examined]:
            try:
                inputs = {id(getattr(edge, "variable", None)) for edge, _ in node.next_functions}
            except RuntimeError:  # its graph has been freed
                continue
            self._examined.add(type(node))
            held = sorted(sizes[key] for key in inputs & sizes.keys())
            if 2 * sum(held[:-1]) > sum(sizes.values()):  # one whole gradient exists in any case
                return True
        return False


def bare_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply`, without the Python around it that only `torch.func` needs."""
    return cast(Any, super(torch.autograd.Function, function)).apply


def never_compile_alone(function: Any) -> None:
    """Dynamo still traces it inside a graph. As a frame of its own, it would make the weights' shapes dynamic."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # from PyTorch 2.7
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
