"""What each layout provides.

A weight's parts are the file's tensors, by the suffix that follows the weight's name. A suffix that starts with a slash
takes the place of "weight" instead: "/scales" is the key "up_proj.scales" for "up_proj.weight".
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from lowbit.formats.scale_types import FLOAT_SCALES
from lowbit.formats.schemes import Scheme
from lowbit.tensor.matrices import Matrices

Parts = dict[str, Tensor]
Config = dict[str, Any]

MXFP4 = Scheme("e2m1", "e8m0", (1, 32))
CODE_OFFSETS = {4: 0x88, 8: 0x80}  # by bits: turns bytes of unsigned codes into two's complement, and back


class Candidate(NamedTuple):
    """A quantized weight that is about to be exported."""

    scheme: Scheme  # its own
    rows: int  # of each matrix in the file, here and in the next
    columns: int
    is_experts: bool


class PublishedLayout(ABC):
    name: ClassVar[str]
    readers: ClassVar[str]  # who opens it, for the export's report
    markers: ClassVar[tuple[str, ...]]  # each quantized weight has one of these parts
    suffixes: ClassVar[tuple[str, ...]]  # all the parts that it may have
    settings: ClassVar[frozenset[str]] = frozenset()  # the keys of its config that it reads, or that change no value
    holds_linears = True
    holds_experts = True  # one by one
    holds_transposed = False  # weights that the model has as (inputs, outputs)
    keeps_weight = True  # in transformers, a packed layer still has an attribute of that name
    takes_adapters = False  # PEFT can wrap those layers

    def __init__(self, config: Config | None = None) -> None:
        """`config` is a folder's `quantization_config`. One that cannot be read raises NotImplementedError."""
        self.config = config or {}
        check_settings(self.config, self.settings | {"quant_method"}, self.name)

    @abstractmethod
    def read(self, parts: Parts, layer: str) -> tuple[Matrices, tuple[int, ...]]:
        """With the weight's shape. To check a file first, this is called with the large parts on the meta device.

        `layer` is the module's name in the file. A part that this does not read is refused.
        """

    @abstractmethod
    def write(self, matrices: Matrices, shape: tuple[int, ...], dtype: torch.dtype, original: Parts) -> Parts:
        """`original` has the parts that the weight was loaded from, if any, with the large ones on the meta device."""

    @abstractmethod
    def schemes_for(self, candidates: Mapping[str, Candidate]) -> dict[str, Scheme]:
        """The scheme in which each is written: its own, if possible. One that is left out is written plain."""

    @abstractmethod
    def config_for(self, schemes: Mapping[str, Scheme], plain_layers: list[str], dtype: torch.dtype) -> Config:
        """The `quantization_config`, without its `quant_method`. `schemes` is by each layer's name in the file."""

    @abstractmethod
    def quantize_options(self) -> Config:
        """The arguments of `quantize_` that give this config's format, for a plan that reads no weights."""

    def is_small(self, suffix: str, parts: Parts) -> bool:
        """Whether the part is needed to check the others, or to write them back as they were."""
        return False

    def is_quantized(self, parts: Parts) -> bool:
        """For a weight that has a marker."""
        return True

    def changes_nothing(self, suffix: str, part: Tensor, scheme: Scheme) -> bool:
        """For a part that `read` has no use for. If so, it is carried to the export."""
        return False

    def dtype_for(self, schemes: Mapping[str, Scheme], dtype: torch.dtype) -> torch.dtype:
        """The one that the config names, and so the one that readers load the model in."""
        return dtype

    def misreading_of(self, schemes: Mapping[str, Scheme]) -> str | None:
        """What the installed transformers is known to get wrong in such a folder."""
        return None

    def readers_of(self, schemes: Mapping[str, Scheme]) -> str:
        return self.readers

    def other_files(self, config: Config) -> dict[str, Config]:
        return {}


def key_of(name: str, suffix: str) -> str:
    return name.removesuffix("weight") + suffix[1:] if suffix.startswith("/") else name + suffix


def name_of(key: str, suffix: str) -> str | None:
    """The weight whose part this key would be."""
    ending, own = (f".{suffix[1:]}", ".weight") if suffix.startswith("/") else (suffix, "")
    return key.removesuffix(ending) + own if key.endswith(ending) else None


def check_settings(config: Config, known: Collection[str], layout: str) -> None:
    """A setting that is empty or false asks for nothing."""
    if unknown := [key for key, value in config.items() if value and key not in known]:
        refuse(f"{layout} with the setting {unknown[0]!r}, which it does not know, and which may change the values")


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"lowbit cannot load {what}. Start from the model's BF16 checkpoint, or from one in a layout that "
        "help(lowbit.load_pretrained) lists."
    )


def as_bytes(tensor: Tensor, *dtypes: torch.dtype) -> Tensor:
    if tensor.dtype not in dtypes:
        raise ValueError(f"one of its parts is {tensor.dtype}, not {dtypes[0]}")
    return tensor.contiguous().view(torch.uint8)


def float_scale_type(scales: Tensor) -> str:
    if scales.dtype not in FLOAT_SCALES:
        raise ValueError(f"its scales are {scales.dtype}")
    return FLOAT_SCALES[scales.dtype]


def checked_shape(matrices: Matrices) -> tuple[Matrices, tuple[int, ...]]:
    """Scales in the wrong order would have the right number."""
    expected = (matrices.size[0], *matrices.tiles)
    if matrices.scales.numel() > 1 and matrices.scales.squeeze().shape != _squeezed(expected):
        raise ValueError(f"its scales have the shape {tuple(matrices.scales.shape)}, not {matrices.tiles}")
    return matrices, matrices.size[1:]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([size for size in shape if size != 1])
