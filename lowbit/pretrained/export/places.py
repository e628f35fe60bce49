"""Where a model's tensors lie in the folder that it came from. One mapping serves packed, plain and unused tensors."""

import torch
from torch import Tensor

from lowbit.nn.filters import has_inputs_first
from lowbit.pretrained.export.skeleton import Skeleton, TransformersSkeleton
from lowbit.pretrained.load.experts import stacks_in
from lowbit.pretrained.load.source import Source


class Places:
    def __init__(self, source: Source, skeleton: Skeleton) -> None:
        self.source, self._skeleton, self._names = source, skeleton, set(source.names())
        self._stacks = stacks_in(source, skeleton.model) if isinstance(skeleton, TransformersSkeleton) else {}

    def key(self, key: str) -> str:
        """A file may leave out the base model's prefix."""
        bare = key.removeprefix(f"{getattr(self._skeleton.model, 'base_model_prefix', '')}.")
        is_known = [each in self._names or each in self._stacks for each in (key, bare)]
        return bare if is_known == [False, True] else key

    def pieces(self, name: str, shape: torch.Size) -> dict[str, range]:
        """The file's matrices, each with its rows among all of the weight's. `shape` ends in (outputs, inputs)."""
        keys = list(map(self.key, self._skeleton.in_file({name: torch.empty(shape, device="meta")})))
        if len(keys) == 1 and len(shape) == 3 and not keys[0].endswith(".weight"):
            members = self._stacks.get(keys[0], keys)
            rows = shape[0] * shape[1] // len(members)
            return {key: range(number * rows, (number + 1) * rows) for number, key in enumerate(members)}
        return {self.key(key): rows for key, rows in (self._skeleton.pieces(name, shape) or {}).items()}

    def is_flipped(self, key: str, shape: torch.Size) -> bool:
        """Whether the file has each matrix of this stack transposed, as Qwen3-VL's has."""
        own = self.source.shapes.get(key) or getattr(self.source.headers.get(key), "shape", ())
        return len(shape) == 3 and tuple(own) == (shape[0], shape[2], shape[1]) != tuple(shape)

    def in_file(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """For plain tensors in the model's own shapes."""
        found: dict[str, Tensor] = {}
        for key, tensor in self._skeleton.in_file(tensors).items():
            if members := self._stacks.get(key := self.key(key)):
                is_transposed = any(has_inputs_first(self._skeleton.owner(x)) for x in tensors if "experts." in x)
                found.update(zip(members, (tensor.mT if is_transposed else tensor).flatten(0, 1).chunk(len(members))))
            else:
                found[key] = tensor.mT if self.is_flipped(key, tensor.shape) else tensor
        return found

    def unused(self) -> list[str]:
        """The tensors for which the model has no use, such as a draft head. None, unless it is the source's class."""
        model, tied = self._skeleton.model, self._skeleton.tied
        if type(model).__name__ not in (self.source.config.get("architectures") or ()):
            return []
        state = {name: torch.empty(each.shape, device="meta") for name, each in model.state_dict().items()}
        ignored = {*tied, *(getattr(model, "_keys_to_ignore_on_save", None) or ())}
        needed = self.in_file({name: each for name, each in state.items() if name not in ignored}).keys()
        if not needed <= self._names:  # the file has other names, so it cannot be told what the model has replaced
            return []
        used = needed | self.source.loaded | {*map(self.key, ignored)}
        return [name for name in self.source.names() if name not in used]
