"""The tensor subclass. Its aten operators are in `lowbit.tensor.ops`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import CODECS, FORMAT_NAMES, FORMAT_VERSION, check_version, residual_bits_for
from lowbit.formats.codec import Codec, Encoding
from lowbit.formats.dtypes import dtype_name, dtype_named
from lowbit.formats.layout import Layout, are_counts, check_block_size
from lowbit.formats.residual import ResidualCodec
from lowbit.formats.schemes import Grid, Storage, block_size_of
from lowbit.kernels.convert import decode
from lowbit.kernels.packed import Packed
from lowbit.kernels.residuals import without_residual
from lowbit.notices import warn_once
from lowbit.tensor.payload import Payload
from lowbit.tensor.window import Window, window_of

if TYPE_CHECKING:
    from typing_extensions import Self


def _refuse_raw_memory(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("This needs the values to lie in memory, and a quantized tensor's do not. Call .dequantize().")


def _as_parameter(data: Tensor, requires_grad: bool) -> Tensor:
    if not isinstance(data, QuantizedTensor):
        warn_once("lowbit's quantized weight was replaced by a plain one. Call quantize_ again to get the saving back.")
    return torch.nn.Parameter(data, requires_grad)


class _NoMemory(torch.UntypedStorage):
    """A wrapper's storage has a size and no address."""

    copy_ = fill_ = _refuse_raw_memory


class QuantizedTensor(Tensor):
    """A tensor whose values are stored as low-bit codes, with scales for each block.

    Its dtype says only what operators see. Its shape, strides and offset select elements of a payload
    that its views share, so a write through any view reaches the codes.

    Example:
        >>> tensor = lowbit.quantize(torch.randn(8, 128), "int8")
        >>> tensor.format, tensor.block_size, tensor.codes.shape, tensor.scales.shape
        ('int8', 64, torch.Size([8, 128]), torch.Size([8, 2, 1]))
    """

    _kind: ClassVar[str]  # names the subclass in files
    _codecs: ClassVar[Collection[Codec]]
    _kinds: ClassVar[dict[str, type[QuantizedTensor]]] = {}
    _handler_for: ClassVar[Callable[[compat.Op], Callable[..., Any]]]
    _chooses_handlers: ClassVar[bool] = False  # its own `_handler_for` serves every call that it takes part in

    _payload: Payload
    _window: Window
    _attached: tuple[Packed, Packed | None]  # see `FOLLOWING_BLOCKS`
    _packed: Packed | None  # the window's blocks, if they hold nothing else and in the same order

    __torch_function__ = compat.NO_TORCH_FUNCTION

    def __new__(
        cls,
        payload: Payload | Tensor,
        shape: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        strides: Sequence[int] | None = None,
        offset: int = 0,
        *,
        requires_grad: bool = True,
    ) -> Self:
        if isinstance(payload, Tensor):  # libraries make a moved parameter with `type(old)(data, requires_grad=...)`
            return cast("Self", _as_parameter(payload, requires_grad))
        self = compat.make_wrapper(cls, shape, strides, offset, dtype, payload.packed.device)
        self._attach(payload)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __init_subclass__(cls, kind: str) -> None:
        cls._kind = kind
        cls._kinds[kind] = cls

    def _attach(self, payload: Payload) -> None:
        packed, shape = payload.packed, self.shape
        window = window_of(packed.layout, packed.encoding.alignment, shape, self.stride(), int(self.storage_offset()))
        self._payload, self._window = payload, window
        if 0 in shape:
            layout = Layout.of(shape)
            self._packed = packed if packed.layout == layout else Packed.zeros(packed.encoding, layout, packed.device)
        else:
            self._packed = packed.region(window.region) if window.is_region else None

    @classmethod
    def _zeros(
        cls,
        encoding: Encoding,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str,
        noise_key: int = 0,
    ) -> Self:
        return cls(Payload(Packed.zeros(encoding, Layout.of(tuple(shape)), device), noise_key), shape, dtype)

    @property
    def _encoding(self) -> Encoding:
        return self._payload.packed.encoding

    @property
    def format(self) -> str:
        return FORMAT_NAMES[self._encoding.codec]

    @property
    def _storage(self) -> Storage:
        return Storage(self._encoding, self._payload.grid)

    @property
    def block_size(self) -> Any:
        """How many values share a scale, or "row", "tensor" or a tile's rows and columns."""
        return block_size_of(self._storage)

    @property
    def codes(self) -> Tensor:
        """The stored bytes. Like a storage, they belong to the whole tensor even if this is a view."""
        return self._payload.packed.codes

    @property
    def scales(self) -> Tensor:
        return self._payload.packed.scales

    @property
    def stored_bytes(self) -> int:
        """Those of the codes, the scales and a trained weight's residual."""
        return self._payload.exact.region(self._window.region).nbytes

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain copy of the values that layers see, outside autograd, in `dtype` or else this tensor's own."""
        if self._payload.may_have_parted:
            self._payload.share_scales()
        packed, dtype = self._payload.packed.region(self._window.region), dtype or self.dtype
        if self._window.fills_region:
            return decode(packed, dtype, (self.shape, self.stride()))
        return self._select(decode(packed, dtype)).clone()

    def _select(self, region_values: Tensor) -> Tensor:
        """This tensor's elements, as a view of the flat values of its window's region."""
        return region_values.as_strided(self.shape, self.stride(), region_values.storage_offset() + self._window.offset)

    def _most_exact(self, device: torch.device | None = None) -> Tensor:
        """A plain copy of the exact values, in at least FP32 or else in the dtype of the unrounded ones."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        if not self._payload.knows_more or not self.numel():
            return self.dequantize(dtype).to(device)
        values = self._select(self._payload.exact_in(self._window.region))
        dtype = dtype if self._payload.unrounded is None else values.dtype
        return values.to(device or self.device, dtype, copy=not self._window.fills_region)

    def _note_gradient(self) -> None:
        """Aliases such as `.data` have no gradient of their own, so a weight's payload remembers it for them."""

    def _before_update(self, accumulates: bool, blends: bool) -> bool:
        """Called before a change in place. Some changes add up over many steps, and some of those make averages.

        Returns whether the result has to go through `_write_first_sum`.
        """
        return False

    def _write_first_sum(self, values: Tensor) -> None:
        raise NotImplementedError

    def _assign(self, values: Tensor) -> None:
        """Replace the values with plain ones, rounded to nearest."""
        self._write(values, stochastic=False)

    def _write(self, values: Tensor, stochastic: bool) -> None:
        """Make plain `values`, which must broadcast to this tensor's shape, its exact values."""
        values = values.detach().expand(self.shape)
        if not self._encoding.codec.holds_negatives and has_negatives(values):
            raise ValueError(
                "Cannot write negative values to non-negative quantized state. Create it with signed=True."
            )
        payload, region = self._payload, self._window.region
        if compat.is_traced(payload.packed.codes):
            raise NotImplementedError("A quantized tensor cannot be changed inside torch.compile. Do it outside.")
        if self._packed is None:
            around = payload.exact_in(region)
            compat.copy_across(self._select(around), values)
            values = around
        payload.write(region, values, stochastic)

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        chooser = cls
        for each in types:
            if each is not cls and issubclass(each, QuantizedTensor):
                chooser = each if each._chooses_handlers else chooser
            elif each is not cls and not compat.is_transparent(each):
                return NotImplemented
        return chooser._handler_for(op)(op, *args, **(kwargs or {}))

    if compat.TO_SKIPS_DISPATCH:

        def to(self, *args: Any, **kwargs: Any) -> Tensor:
            device, dtype, non_blocking = compat.parse_to(*args, **kwargs)
            if device is None or torch.empty(0, device=device).device == self.device:
                return super().to(*args, **kwargs)
            return torch.ops.aten._to_copy(self, device=device, dtype=dtype or self.dtype, non_blocking=non_blocking)

    def untyped_storage(self) -> Any:
        storage = super().untyped_storage()
        storage.__class__ = _NoMemory
        return storage

    def storage(self) -> NoReturn:
        raise TypeError(
            "A quantized tensor has no memory that holds its values. Call .dequantize(). For safetensors, use "
            "lowbit.save_safetensors(), or pass the state dict through lowbit.dequantize_state_dict()."
        )

    # These go around the operators, and would follow a null pointer.
    apply_ = map_ = map2_ = __dlpack__ = _refuse_raw_memory

    def numpy(self, *, force: bool = False) -> Any:
        """An array is expected to share its tensor's memory, and a write to a copy would be lost."""
        values = self.dequantize() if force else raw_values(self)
        return _refuse_raw_memory() if values is None else values.numpy(force=force)

    def share_memory_(self) -> Self:
        self._payload.exact.map(Tensor.share_memory_)
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    @property
    def data(self) -> Tensor:
        return compat.get_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        # PyTorch alone would change the wrapper's shape, dtype and device, and leave the payload behind.
        self._note_gradient()
        is_alike = isinstance(value, type(self)) and value._payload.is_average == self._payload.is_average
        quantized = cast(QuantizedTensor, value) if is_alike else self._replacement(value)
        quantized._payload.take_place_of(self._payload)
        compat.set_data(self, quantized)
        self._attach(quantized._payload)

    def _replacement(self, values: Tensor) -> QuantizedTensor:
        """`values` in this tensor's format, to be assigned to its `data`."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        details = [f"format={self.format!r}", *self._details(), f"block_size={self.block_size!r}"]
        details += [f"shape={tuple(self.shape)}", f"dtype={self.dtype}", f"device='{self.device}'"]
        details += ["requires_grad=True"] * self.requires_grad
        return f"{type(self).__name__}({', '.join(details)})"

    def _details(self) -> list[str]:
        return []

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        packed, grid = self._payload.packed, self._payload.grid
        description = (self._kind, packed.encoding.codec.name, packed.encoding.block_size, *packed.layout)
        return list(packed.encoding.codec.buffer_names), (*description, self.dtype, self.storage_offset(), grid)

    def _stable_hash_for_caching(self) -> str:
        """Lets `torch.compile` cache graphs between processes."""
        return repr(
            (FORMAT_VERSION, self.__tensor_flatten__(), self.shape, self.stride(), self.device, self.requires_grad)
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> QuantizedTensor:
        kind, codec, block_size, rows, columns, dtype, offset, grid = context
        buffers = (inner[name] for name in CODECS[codec].buffer_names)
        packed = Packed(Encoding(CODECS[codec], block_size), Layout(rows, columns), *buffers)
        return QuantizedTensor._kinds[kind](Payload(packed, grid=grid), shape, dtype, strides, offset)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        self._note_gradient()
        payload = copy.deepcopy(self._payload, memo)
        twin = type(self)(payload, self.shape, self.dtype, self.stride(), int(self.storage_offset()))
        twin.requires_grad_(self.requires_grad)
        if self.is_leaf and not isinstance(self, torch.nn.Parameter):  # as for plain tensors
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in vars(twin)}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        fields, payload = self._fields(), self._payload
        if self._has_spanning_blocks and payload.is_full_width and compat.is_within(compat.Need.EXACT_TRANSFER):
            # New blocks are rounded from these, so that the master still rounds to its weight.
            fields |= {"format_version": 3, "unrounded": payload.exact_in(payload.whole).cpu()}
        return rebuild, (fields,)

    @property
    def _has_spanning_blocks(self) -> bool:
        """Whether blocks run on from one row into the next, so that a shard's edge may cut one."""
        return Layout.of((2, *self.shape[1:])).rows == 1

    def _fields(self) -> dict[str, Any]:
        payload, packed = self._payload, self._payload.storable()
        is_usual = payload.residual_bits == residual_bits_for(self._encoding.codec)
        return {
            "format_version": packed.encoding.codec.version,
            "kind": self._kind,
            "codec": packed.encoding.codec.name,
            "block_size": packed.encoding.block_size,
            **({"grid": tuple(payload.grid)} if payload.grid else {}),
            "layout": tuple(packed.layout),
            **packed.named_buffers,
            **({} if is_usual or payload.is_average else {"residual_bits": payload.residual_bits}),
            "noise": (payload.noise_key, payload.roundings),
            "shape": tuple(self.shape),
            "strides": self.stride(),
            "offset": self.storage_offset(),
            "dtype": dtype_name(self.dtype),
            "requires_grad": self.requires_grad,
            "is_parameter": isinstance(self, torch.nn.Parameter),
        }


def _current_blocks(tensor: Any) -> Packed | None:
    if tensor._attached[0] is not tensor._payload.packed:
        tensor._attach(tensor._payload)
    return tensor._attached[1]


def _attach_blocks(tensor: Any, blocks: Packed | None) -> None:
    tensor._attached = tensor._payload.packed, blocks


# `_packed` for the subclasses whose payload may widen to FP32, and so get other buffers, through any of its views.
FOLLOWING_BLOCKS: Any = property(_current_blocks, _attach_blocks)


def _buffer_property(name: str) -> property:
    return property(lambda tensor: tensor._payload.exact.named_buffers.get(name))


# `torch.compile` finds a subclass's inner tensors as its attributes.
for _name in {name for codec in CODECS.values() for name in codec.buffer_names[2:]}:
    setattr(QuantizedTensor, _name, _buffer_property(_name))


def rebuild(fields: dict[str, Any]) -> Tensor:
    """Unpickle a quantized tensor. Files name this function, so its path is part of the stored format."""
    check_version(fields.get("format_version"), "A saved quantized tensor")
    try:
        check_block_size(fields["block_size"])
        for name in ("layout", "noise", "shape", "strides", "offset"):
            if not are_counts([fields[name]] if name == "offset" else fields[name]):
                raise ValueError(f"its {name} is {fields[name]!r}")
        encoding = Encoding(CODECS[fields["codec"]], fields["block_size"])
        packed = Packed(encoding, Layout(*fields["layout"]), *(fields[name] for name in encoding.codec.buffer_names))
        cls, shown = QuantizedTensor._kinds[fields["kind"]], without_residual(packed)
        (key, roundings), dtype = fields["noise"], dtype_named(fields["dtype"])
        if shown.encoding.codec not in cls._codecs or not dtype.is_floating_point:
            raise ValueError(f"no {cls._kind} is in {encoding.codec} and appears as {dtype}")
        payload = Payload(shown, key, roundings, residual_bits_for(shown.encoding.codec, fields.get("residual_bits")))
        if "grid" in fields:
            if not are_counts(fields["grid"]):
                raise ValueError(f"its grid is {fields['grid']!r}")
            payload.grid, payload.may_have_parted = Grid(*fields["grid"]), True
        if isinstance(encoding.codec, ResidualCodec):
            payload.residual_bits, payload.with_residual = encoding.codec.residual_bits, packed
        if (unrounded := fields.get("unrounded")) is not None:
            if unrounded.shape != (packed.layout.numel,) or not unrounded.is_floating_point():
                raise ValueError(f"its unrounded values are {unrounded.dtype} {tuple(unrounded.shape)}")
            payload.unrounded, payload.with_residual = unrounded, None
        tensor = cls(payload, fields["shape"], dtype, fields["strides"], fields["offset"])
        if fields["is_parameter"]:
            return torch.nn.Parameter(tensor, fields["requires_grad"])
        return tensor.requires_grad_(fields["requires_grad"])
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise ValueError(f"A saved quantized tensor is damaged: {error}. Restore it from another copy.") from error


def plain(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def raw_values(tensor: QuantizedTensor) -> Tensor | None:
    """Decoded values, for the callers that only read a tensor's memory."""
    if not compat.is_within(compat.Need.RAW_VALUES):
        return None
    warn_once(
        "lowbit decodes quantized weights for nn.DataParallel's replicas and for offloading to disk, so those copies "
        "have full size. DistributedDataParallel, fully_shard and offloading to the CPU keep the weights small."
    )
    return tensor.dequantize()


def has_negatives(values: Tensor) -> bool:
    if values.is_meta or not values.numel():
        return False
    if isinstance(values, QuantizedTensor):
        return values._encoding.codec.holds_negatives and has_negatives(values.dequantize(torch.float32))
    smallest = float(values.amin())
    return bool((values < 0).any()) if math.isnan(smallest) else smallest < 0


def _refuse_as_plain_data(tensor: Tensor, value: Tensor) -> None:
    if isinstance(value, QuantizedTensor) and not isinstance(tensor, QuantizedTensor):
        raise TypeError(
            "A quantized tensor cannot become a plain one's data. Use plain.data.copy_(quantized), or assign "
            "quantized.dequantize()."
        )


compat.check_data_assignments(_refuse_as_plain_data)
rebuild.__module__ = "lowbit.tensor"
compat.allow_unpickling(rebuild)
