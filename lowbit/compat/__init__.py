"""Every branch on PyTorch's version and every use of its private API, each with its reason."""

from lowbit.compat.backward import CompiledGraphs, gradient_hooks, is_in_backward, reducing_wrappers
from lowbit.compat.callers import (
    CALLERS,
    Caller,
    Need,
    calling_object,
    is_called_by,
    is_within,
    is_within_deepspeed,
    stale_callers,
)
from lowbit.compat.dtensor import (
    dtensor_like,
    gathered,
    is_dtensor,
    local,
    placed_like,
    placements,
    reduce_scatter,
    replicated_like,
    rewrapper,
    shard_box,
    shard_like,
    sharded_parameters,
    shards_of,
    wait_for_offloaded,
)
from lowbit.compat.fsdp1 import is_flattened_by_fsdp1, on_fsdp1_inspection
from lowbit.compat.modules import (
    can_swap,
    detach_computed_weights,
    is_compiled,
    metadata_of,
    reattach_gradient_hooks,
    remove_forward_hooks,
    set_state_dict_hooks,
    swap_in,
    with_metadata,
    without_compile_prefix,
    without_weak_references,
)
from lowbit.compat.openmp import openmp_parallel
from lowbit.compat.operators import (
    ITEM,
    Op,
    TorchDispatchMode,
    is_composite,
    is_view,
    may_write,
    named_arguments,
    never_compiled,
    outside_compile,
    untraced,
    written_arguments,
)
from lowbit.compat.optimizers import (
    BOOKKEEPING,
    add_to_each,
    asked_by_grad_scaler,
    change_optimizer_class,
    has_step_hooks,
    is_initialised_optimizer,
    let_grad_scaler_through,
    own_step,
    step_pre_hooks,
)
from lowbit.compat.pickling import allow_unpickling, notes_on, unpickling_as
from lowbit.compat.products import INT8_PRODUCT, fp8_product, has_fast_product
from lowbit.compat.tensors import (
    ABSENT,
    DATA_SETTER,
    NO_TORCH_FUNCTION,
    TO_SKIPS_DISPATCH,
    all_fit,
    allowing_views,
    as_parameter_becomes,
    bump_versions,
    check_data_assignments,
    copy_across,
    extent_of,
    get_data,
    has_memory,
    has_own_dispatch,
    is_in_autocast,
    is_plain_memory,
    is_traced,
    is_transparent,
    is_writable,
    make_wrapper,
    map_tensors,
    metadata_guard,
    override_flattening,
    parse_to,
    plain_addresses,
    set_data,
    sparse_bytes,
    tensors_in,
    version_of,
    without_subclass_functions,
)
from lowbit.compat.version import TORCH_VERSION, require_version
