"""Every branch on PyTorch's version and every use of its private API, each with its reason."""

from lowbit.compat.callers import CALLERS, Caller, Need, is_called_by, is_within
from lowbit.compat.dtensor import dtensor_like, is_dtensor, local, placed_like, placements, replicated_like, shard_box
from lowbit.compat.modules import (
    can_swap,
    reattach_gradient_hooks,
    set_state_dict_hooks,
    swap_in,
    without_weak_references,
)
from lowbit.compat.openmp import openmp_parallel
from lowbit.compat.operators import (
    Op,
    is_composite,
    is_view,
    named_arguments,
    outside_compile,
    untraced,
    written_arguments,
)
from lowbit.compat.optimizers import change_optimizer_class, increment, let_grad_scaler_through, step_pre_hooks
from lowbit.compat.pickling import allow_unpickling, unpickling_as
from lowbit.compat.tensors import (
    NO_TORCH_FUNCTION,
    TO_SKIPS_DISPATCH,
    bump_versions,
    get_data,
    has_memory,
    has_own_dispatch,
    is_plain_memory,
    is_traced,
    is_transparent,
    is_writable,
    make_wrapper,
    map_tensors,
    parse_to,
    set_data,
    tensors_in,
    version_of,
)
from lowbit.compat.version import TORCH_VERSION, require_version
