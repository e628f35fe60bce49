"""The tensor subclass. Its aten operators are in `lowbit.tensor.ops`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

import torch
from torch import Tensor

from lowbit import compat
from lowbit.formats.catalog import CODECS, FORMAT_NAMES, FORMAT_VERSION
from lowbit.formats.codec import Codec, Encoding
from lowbit.formats.layout import Layout
from lowbit.formats.schemes import Storage, block_size_of
from lowbit.kernels.library.conversions import decode
from lowbit.kernels.packed import Packed
from lowbit.notices import warn_once
from lowbit.tensor import pickling
from lowbit.tensor.payload import Payload
from lowbit.tensor.window import Window, window_of

if TYPE_CHECKING:
    from typing_extensions import Self

CONTENT_ATTRIBUTES = ("_payload", "_window", "_packed", "_memory", "_has_hooks")  # lowbit's, and not the user's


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
    _handler_for: ClassVar[Callable[[compat.Op], Callable[..., Any]]]
    _chooses_handlers: ClassVar[bool] = False  # its own `_handler_for` serves every call that it takes part in

    _payload: Payload
    _window: Window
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

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind:
            cls._kind, pickling.CLASSES[kind] = kind, cls

    def _attach(self, payload: Payload) -> None:
        packed, shape = payload.packed, self.shape
        window = window_of(packed.layout, packed.encoding, shape, self.stride(), int(self.storage_offset()))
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
        return cls(Payload(Packed.zeros(encoding, encoding.layout_of(shape), device), noise_key), shape, dtype)

    def _zeros_like_self(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Self:
        """In the same format, with no residual or master."""
        encoding, own = self._encoding, self._payload
        if encoding.transposed not in (None, tuple(shape[-2:])):
            if 0 not in shape:
                raise NotImplementedError(
                    f"A {self.format} weight whose blocks run down its columns cannot be cut along them, as sharding "
                    'GPT-2 would. Train it unsharded, or in a format such as "int12".'
                )
            encoding = encoding._replace(transposed=None)
        new = self._zeros(encoding, shape, dtype, device, own.noise_key)
        new._payload.residual_bits, new._payload.grid = own.residual_bits, own.grid
        return new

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
        """A plain copy of the served values, outside autograd, in `dtype` or else this tensor's own."""
        packed, dtype = self._served_blocks(), dtype or self.dtype
        if self._window.fills_region:
            return decode(packed, dtype, (self.shape, self.stride()))
        return self._select(decode(packed, dtype)).clone()

    def _served_blocks(self) -> Packed:
        """Those of the window's region."""
        if self._payload.scales_need_sync:
            self._payload.share_scales()
        return self._payload.packed.region(self._window.region)

    def _select(self, region_values: Tensor) -> Tensor:
        """This tensor's elements, as a view of the flat values of its window's region."""
        return region_values.as_strided(self.shape, self.stride(), region_values.storage_offset() + self._window.offset)

    def _exact(self, device: torch.device | None = None) -> Tensor:
        """A plain copy of the exact values, in at least FP32 or else in the master's dtype."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        if not self._payload.has_exact_value or not self.numel():
            return self.dequantize(dtype).to(device)
        values = self._select(self._payload.exact_in(self._window.region))
        dtype = values.dtype if values.itemsize == 2 else dtype
        return values.to(device or self.device, dtype, copy=not self._window.fills_region)

    def _note_use(self) -> None:
        """Called as an operator takes this tensor, for what only a parameter knows and its aliases do not."""

    def _in_region(self, values: Tensor) -> Tensor:
        """The exact values of the window's region, with plain `values` in place of this tensor's."""
        values = values.detach().expand(self.shape)
        if not self._encoding.codec.holds_negatives and has_negatives(values):
            raise ValueError(
                "Cannot write negative values to non-negative quantized state. Create it with signed=True."
            )
        if compat.is_traced(self.codes):
            raise NotImplementedError("A quantized tensor cannot be changed inside torch.compile. Do it outside.")
        if self._packed is not None:
            return values
        around = self._payload.exact_in(self._window.region)
        around = around if around.dtype == values.dtype else around.float()
        compat.copy_across(self._select(around), values)
        return around

    def _write(self, values: Tensor, stochastic: bool) -> None:
        """Round plain `values`, which must broadcast to this tensor's shape, into the storage that it has."""
        self._payload.write(self._window.region, self._in_region(values), stochastic)

    _update = _write  # for arithmetic, for which a weight may take more storage

    def _load(self, values: Tensor) -> None:
        """Replace the values with plain ones, rounded to nearest."""
        self._write(values, stochastic=False)

    @classmethod
    @compat.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        chooser = cls
        for each in types:
            if each is not cls and issubclass(each, QuantizedTensor):
                chooser = each if each._chooses_handlers else chooser
            elif each is not cls and not compat.is_transparent(each):
                return NotImplemented
        with compat.without_subclass_functions():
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
        return plain(self).numpy(force=True) if force else _refuse_raw_memory()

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
        self._note_use()
        is_alike = isinstance(value, QuantizedTensor) and value._kind == self._kind and value.format != "fp32"
        quantized = cast(QuantizedTensor, value) if is_alike else self._replacement(value)
        if is_alike and quantized._payload is not self._payload:
            quantized._payload.has_had_gradient = False  # that was another parameter's
        compat.set_data(self, quantized)
        self._attach(quantized._payload)

    def _replacement(self, values: Tensor) -> QuantizedTensor:
        """`values` in this tensor's format, to be assigned to its `data`."""
        raise NotImplementedError

    def tolist(self) -> Any:
        return plain(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        details = [f"format={self.format!r}", *self._details(), f"block_size={self.block_size!r}"]
        details += [f"shape={tuple(self.shape)}", f"dtype={self.dtype}", f"device='{self.device}'"]
        details += ["requires_grad=True"] * self.requires_grad
        return f"{type(self).__name__}({', '.join(details)})"

    def _details(self) -> list[str]:
        return []

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        packed, grid = self._payload.packed, self._payload.grid
        description = (self._kind, packed.encoding.codec.name, *packed.encoding[1:], *packed.layout)
        return list(packed.encoding.codec.buffer_names), (*description, self.dtype, self.storage_offset(), grid)

    def _stable_hash_for_caching(self) -> str:
        """Lets `torch.compile` cache graphs between processes."""
        return repr(
            (
                FORMAT_VERSION,
                QuantizedTensor.__tensor_flatten__(self),
                self.shape,
                self.stride(),
                self.device,
                self.requires_grad,
            )
        )

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> QuantizedTensor:
        kind, codec, block_size, transposed, rows, columns, dtype, offset, grid = context
        buffers = (inner[name] for name in CODECS[codec].buffer_names)
        packed = Packed(Encoding(CODECS[codec], block_size, transposed), Layout(rows, columns), *buffers)
        return pickling.CLASSES[kind](Payload(packed, grid=grid), shape, dtype, strides, offset)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        payload = copy.deepcopy(self._payload, memo)
        twin = type(self)(payload, self.shape, self.dtype, self.stride(), int(self.storage_offset()))
        twin.requires_grad_(self.requires_grad)
        if self.is_leaf and not isinstance(self, torch.nn.Parameter):  # as for plain tensors
            twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy({k: v for k, v in vars(self).items() if k not in CONTENT_ATTRIBUTES}, memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return pickling.rebuild, (pickling.fields_of(self),)


def _buffer_property(name: str) -> property:
    return property(lambda tensor: tensor._payload.exact.named_buffers.get(name))


# `torch.compile` finds a subclass's inner tensors as its attributes.
for _name in {name for codec in CODECS.values() for name in codec.buffer_names[2:]}:
    setattr(QuantizedTensor, _name, _buffer_property(_name))


def plain(tensor: Tensor) -> Tensor:
    """The exact values, in the tensor's dtype."""
    if not isinstance(tensor, QuantizedTensor):
        return tensor
    return tensor._exact().to(tensor.dtype) if tensor._payload.has_exact_value else tensor.dequantize()


def widened(tensor: Tensor) -> Tensor:
    """The exact values in at least FP32, with nothing lost to a 16-bit appearance."""
    dtype = torch.promote_types(tensor.dtype, torch.float32) if tensor.is_floating_point() else tensor.dtype
    return (tensor._exact() if isinstance(tensor, QuantizedTensor) else tensor).to(dtype)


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
