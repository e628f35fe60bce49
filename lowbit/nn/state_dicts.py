"""The hooks through which a module that owns a quantized weight saves and loads it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn

from lowbit import compat
from lowbit.released_shapes import are_saved_swapped, expect_older_optimizer_state
from lowbit.tensor import QuantizedTensor, QuantizedWeight, access, serial
from lowbit.tensor.entry import ShardEntry, StateDictEntry
from lowbit.tensor.transposed import swapped, transposition_of

_substitutes: dict[int, Callable[[Tensor], Tensor]] = {}  # by the parameter's id


def update_hooks(module: nn.Module, is_quantized: bool) -> None:
    """In a quantized model, each module with a matrix has the hooks. A file may have one packed that is plain here."""
    params = module.parameters(recurse=False)
    is_needed = is_quantized and any(not nn.parameter.is_lazy(param) and param.dim() >= 2 for param in params)
    is_needed = is_needed or (is_quantized and any(map(transposition_of, module.parameters())))
    compat.set_state_dict_hooks(module, _make_entries, _round_incoming_weights, is_needed)


def _on_new_parameter(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    """A quantized weight brings the hooks to a module that `quantize_` never saw."""
    if isinstance(param, QuantizedWeight) and not compat.has_state_dict_hook(module, _make_entries):
        compat.set_state_dict_hooks(module, _make_entries, _round_incoming_weights, True)


def _own_parameters(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    """A parametrization that is added later moves a weight into a child, which has no hooks."""
    parametrizations = getattr(module, "parametrizations", None)
    moved = parametrizations.named_parameters("parametrizations") if isinstance(parametrizations, nn.Module) else ()
    return [*module.named_parameters(recurse=False), *moved]


def _make_entries(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """Pickles of whole models name this function and the next."""
    for name, weight in _own_parameters(module):
        shard = compat.local(weight)
        if isinstance(shard, QuantizedWeight) and state.get(prefix + name, weight) is not weight:  # no `keep_vars`
            entry = access.as_entry(shard, StateDictEntry if shard is weight else ShardEntry)
            state[prefix + name] = compat.shard_like(weight, entry)


def _round_incoming_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    # Left alone, `copy_` would take a master to hold plain values, and `assign=True` would put plain weights in.
    is_assigned = metadata.get("assign_to_params_buffers")
    _swap_older_weights(module, state, prefix)
    for name, param in _own_parameters(module):
        value, shard = _unpacked(state, prefix + name, param), compat.local(param)
        fits = isinstance(value, Tensor) and value.shape == param.shape
        if fits and isinstance(shard, QuantizedWeight) and compat.placements(value) == compat.placements(param):
            new = compat.local(value)
            if id(param) in _substitutes and not isinstance(new, QuantizedTensor):
                new = packed if access.has_same_format(shard, packed := _substitutes[id(param)](new)) else new
            dtype = param.dtype if isinstance(new, QuantizedWeight) else new.dtype
            new = new if access.has_same_format(shard, new) else access.in_format_of(shard, new, param.requires_grad)
            rounded = compat.shard_like(
                param, access.appearing_as(new, dtype if dtype.is_floating_point else param.dtype)
            )
            state[prefix + name] = _shared(param, rounded) if is_assigned else rounded


@contextmanager
def substituting(functions: Mapping[Tensor, Callable[[Tensor], Tensor]]) -> Iterator[None]:
    """When one of these parameters loads plain values, its function may return a packed weight that has them."""
    _substitutes.update({id(param): function for param, function in functions.items()})
    try:
        yield
    finally:
        for param in functions:
            _substitutes.pop(id(param), None)


def _unpacked(state: dict[str, Any], key: str, param: Tensor) -> Any:
    """The Trainer resumes by loading a packed folder's tensors as they are."""
    if serial.is_serialized(state.get(key)):
        state[key] = serial.deserialize(cast(Tensor, state[key]), param.dtype)
    return state.get(key)


def _swap_older_weights(module: nn.Module, state: dict[str, Any], prefix: str) -> None:
    weights = {prefix + name: x for name, x in module.named_parameters(remove_duplicate=False) if transposition_of(x)}
    values = {key: x for key in weights if isinstance(x := _unpacked(state, key, weights[key]), Tensor)}
    if are_saved_swapped((weights[key], value) for key, value in values.items()):
        state.update({key: swapped(value) for key, value in values.items()})
        expect_older_optimizer_state()


def _shared(replaced: Tensor, value: Tensor) -> Tensor:
    """One new parameter for all modules that had the same old one, so that `assign=True` keeps ties."""
    earlier = vars(replaced).get("_lowbit_replacement")
    if earlier is None or earlier.device != value.device or not (value.is_meta or earlier.equal(value)):
        vars(replaced)["_lowbit_replacement"] = nn.Parameter(value)
    return vars(replaced)["_lowbit_replacement"]


nn.modules.module.register_module_parameter_registration_hook(_on_new_parameter)
_decode_for_hugging_face = _make_entries  # its name in released pickles
