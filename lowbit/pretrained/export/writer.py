"""Chooses an export's layout, and writes its folder."""

import json
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from lowbit import compat
from lowbit.checkpoint.drafts import drafting
from lowbit.checkpoint.ranks import Ranks
from lowbit.checkpoint.run_parts import Optimizers, Run
from lowbit.nn.filters import has_inputs_first
from lowbit.notices import warn_once
from lowbit.pretrained import gguf
from lowbit.pretrained.export import adapter, packing, values
from lowbit.pretrained.export.config import keep_source_keys
from lowbit.pretrained.export.places import Places
from lowbit.pretrained.export.skeleton import Skeleton, TransformersSkeleton, skeleton_of
from lowbit.pretrained.export.summary import ExportReport
from lowbit.pretrained.layouts import LAYOUTS
from lowbit.pretrained.layouts.interface import Config, PublishedLayout, key_of
from lowbit.pretrained.load import source
from lowbit.pretrained.load.folder import LAYOUT_FILES
from lowbit.pretrained.safetensors_writer import write_shards
from lowbit.pretrained.save_pretrained import FROM_BITSANDBYTES
from lowbit.tensor import QuantizedWeight, access
from lowbit.tensor.transposed import swapped, transposition_of

PLAIN, GGUF = "plain", "gguf"
_WEIGHTS = r"(diffusion_)?(pytorch_)?model(-\d{5}-of-\d{5,6})?\.(safetensors|bin)(\.index\.json)?"
_MODEL_FILE = re.compile(rf"config\.json|{'|'.join(map(re.escape, LAYOUT_FILES))}|{_WEIGHTS}")


def export(
    model: nn.Module,
    path: str | os.PathLike[str],
    layout_name: str | None,
    optimizer: Optimizers,
    is_alone: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
) -> ExportReport:
    """With `is_alone`, no other rank takes part. `state_dict` has values to write in place of the model's."""
    if layout_name not in (None, *(known := [*LAYOUTS, GGUF, PLAIN])):
        raise ValueError(f"Unknown layout {layout_name!r}. Choose one of {', '.join(map(repr, known))}.")
    run, path = Run(model, optimizer), os.path.expanduser(path)
    if state_dict is not None:
        run.entries = _with_values(run.entries, state_dict)
    if gguf.is_gguf_name(path) and layout_name not in (None, GGUF):
        raise ValueError(f"{path} names a GGUF file, and {layout_name} is a layout of folders. Change one of them.")
    if os.path.isfile(path) and not gguf.is_gguf_name(path):
        raise ValueError(f"{path} is a file. Name a folder.")
    if gguf.is_gguf_name(path) or layout_name == GGUF or (layout_name is None and gguf.came_from_gguf(run.model)):
        return gguf.module("export").export(run.model, run.entries, Path(path), Ranks(None, is_alone))
    job = _Export(run, layout_name)
    if not job.added:
        adapter.refuse_earlier_adapter(path)
    ranks, stream = Ranks(None, is_alone), job.tensors()
    added = {name: values.plain(tensor) for name, tensor in job.added.items()}
    with ranks.failing_together():
        try:
            if ranks.rank == 0:
                job.write(Path(path), stream, added)
        finally:  # the other ranks are waiting in its collectives
            deque(stream if ranks.is_distributed else (), 0)
    unpacked = {job.skeleton.owner(name) for name in job.report.unpacked} - {job.skeleton.head}
    if job.layout and (unpacked or job.report.largest_error):
        warn_once(f"lowbit cannot give {job.layout.name} these weights as they are. {job.report}")
    if misreading := job.layout and job.layout.misreading_of(job.schemes):
        warn_once(f"The export is sound, but transformers misreads {misreading}. Serve it, or open it with lowbit.")
    return job.report


def _with_values(entries: dict[str, Any], state: Mapping[str, Tensor]) -> dict[str, Any]:
    if strange := entries.keys() ^ state.keys():
        raise ValueError(f"The state dict and the model differ in {min(strange)!r}. Pass all of the model's entries.")
    new: dict[int, Tensor] = {}  # tied weights stay one tensor
    for name, own in entries.items():
        value = state[name]
        if isinstance(own, QuantizedWeight) and id(own) not in new:
            rounded: Any = value if access.has_same_format(own, value) else access.in_format_of(own, value)
            value = access.appearing_as(rounded, own.dtype)
        new.setdefault(id(own), value)
    return {name: new[id(own)] for name, own in entries.items()}


def check(model: nn.Module) -> None:
    """Raise if the model could not be given back in the layout that it came from."""
    run = Run(model, None)
    gguf.module("export").checked_file(model, run.entries) if gguf.came_from_gguf(model) else _Export(run, None)


def is_published(path: Path) -> bool:
    if any(path.glob("*.gguf")):
        return True
    return (path / "config.json").exists() and source.Source(path, "model", {}).layout is not None


class _Export:
    def __init__(self, run: Run, layout_name: str | None) -> None:
        model: Any = run.model
        model = model.get_base_model() if adapter.is_adapted(model) else model
        self.run, self.skeleton = run, skeleton_of(model)
        self.base, self.added, replaced = _parts_of(run, self.skeleton)
        if offloaded := [name for name, tensor in self.base.items() if tensor.is_meta]:
            raise ValueError(f"{offloaded[0]!r} is offloaded or has no values. Load the whole model on the CPU first.")
        # These are taken as the file has them, (outputs, inputs), though the model's class has them the other way.
        self.held_transposed = {name for name in self.base if _is_linear_now(model, self.skeleton, name)}
        stored = {name: swapped(weight) for name, weight in self.base.items() if transposition_of(weight)}
        self.base, self.held_transposed = self.base | stored, self.held_transposed | stored.keys()
        self.source = _source_of(model, self.skeleton, layout_name)
        packable = {name: tensor for name, tensor in self.base.items() if name not in replaced}

        origin = self.source.layout if self.source else None
        self.places = Places(self.source, self.skeleton) if self.source and self.source.headers else None
        same = packing.as_in_source(self.skeleton, packable, self.places) if self.places and origin else None
        if layout_name is None:
            came_from = "bitsandbytes" if vars(model).get(FROM_BITSANDBYTES) else origin.name if origin else PLAIN
            layout_name = came_from if same or came_from == PLAIN else self._exact_layout(packable, came_from)
        self.is_as_source = bool(same and origin and origin.name == layout_name)
        self.layout: PublishedLayout | None = None if layout_name == PLAIN else LAYOUTS[layout_name]()
        self.layout = origin if origin and self.is_as_source else self.layout
        self.plan: dict[str, packing.Packing] = same if same and self.is_as_source else {}
        reasons: dict[str, str] = {}
        if self.layout:
            if self.added and not self.layout.takes_adapters:
                raise ValueError(f"PEFT cannot put an adapter on the layers of {layout_name}. {adapter.MERGE}")
            if not self.plan:
                self.plan, reasons = packing.for_layout(self.skeleton, packable, self.layout, self.held_transposed)
            if not self.plan:
                why = "; ".join(f"{name!r}: {reason}" for reason, name in {y: x for x, y in reasons.items()}.items())
                remedy = f'{why}. Try another layout, or "plain".' if why else "Quantize it first."
                raise ValueError(f"This model has no quantized layer that {layout_name} could hold. {remedy}")
        else:
            self.is_as_source = bool(self.source and self.source.headers and not origin)
        self.schemes = {key.removesuffix(".weight"): each.scheme for each in self.plan.values() for key in each.pieces}
        readers = self.layout.readers_of(self.schemes) if self.layout else "any server"
        self.report = ExportReport(layout=layout_name, readers=readers, reasons=reasons)
        self._unused = self.places.unused() if self.places else []
        self._has_wider_tensors = False

    def _exact_layout(self, weights: dict[str, Tensor], preferred: str) -> str:
        """For a model that was converted to another format since it was loaded."""
        for name in (preferred, *LAYOUTS):
            packings, _ = packing.for_layout(self.skeleton, weights, LAYOUTS[name](), self.held_transposed)
            if packings and all(each.is_exact_for(weights[key]) for key, each in packings.items()):
                return name
        return PLAIN

    def write(self, path: Path, stream: Iterator[tuple[str, Tensor]], added: dict[str, Tensor]) -> None:
        path.mkdir(parents=True, exist_ok=True)
        with drafting(path, lambda file: bool(_MODEL_FILE.fullmatch(file.name))) as draft:
            (folder := draft / adapter.BASE if added else draft).mkdir(exist_ok=True)
            same = self.source if self.is_as_source else None
            files = {key: file.name for key, file in same.files.items()} if same else {}
            (weights := draft.parent / "weights").mkdir()
            write_shards(weights, self.skeleton.stem, stream, files, same.metadata if same else {})
            self._write_configs(folder)
            for file in weights.iterdir():
                file.rename(folder / file.name)
            is_outdated = _holds_another_model(path, json.loads((folder / "config.json").read_bytes()))
            for name, file in self.source.side_files.items() if self.source else ():
                is_wanted = same if name in LAYOUT_FILES else is_outdated or not (path / name).exists()
                if is_wanted and file.exists():
                    (draft / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(file, draft / name)
            if added:
                adapter.save(self.run.model, added, draft, path / adapter.BASE)
        if added:
            adapter.share_tokenizer(path)

    def _write_configs(self, folder: Path) -> None:
        dtype, config = self.skeleton.dtype, Config()
        if self.is_as_source and self.source:
            named = self.source.config.get("dtype") or self.source.config.get("torch_dtype")
            dtype = getattr(torch, named) if named and not self._has_wider_tensors else dtype
            config = self.source.quantization or {}
        elif self.layout:
            unused = [name.removesuffix(".weight") for name in self._unused if name.endswith(".weight")]
            config = {"quant_method": self.layout.name}
            config |= self.layout.config_for(self.schemes, self.skeleton.plain_layers(self.plan) + unused, dtype)
            for name, content in self.layout.other_files(config).items():
                (folder / name).write_text(json.dumps(content, indent=2))
        self.skeleton.save_configs(folder, config, self.layout.dtype_for(self.schemes, dtype) if self.layout else dtype)
        if self.source and not self.source.is_packed and isinstance(self.skeleton, TransformersSkeleton):
            config_class = type(self.skeleton.model.config)
            keep_source_keys(folder / "config.json", self.source.config, config_class, self.is_as_source)

    @torch.no_grad()
    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        same, written = self.source if self.is_as_source else None, set()
        for key, tensor in self._plain_tensors():
            if same and key in same.headers and tensor.dtype != (dtype := same.headers[key].dtype):
                is_lossless = tensor.to(dtype).to(tensor.dtype).equal(tensor)
                tensor, self._has_wider_tensors = (
                    tensor.to(dtype) if is_lossless else tensor,
                    self._has_wider_tensors or not is_lossless,
                )
            written.add(key)
            yield key, tensor
        pieces = values.packed(self.base, self.plan, bool(self.run.optimizers), self.is_as_source, self.report)
        for key, (matrices, shape) in pieces:
            assert self.layout is not None
            original = same.parts_of(key) if same and same.shapes[key] == shape else {}
            parts = self.layout.write(matrices, shape, self.skeleton.dtype, original)
            for suffix, part in parts.items():
                like = original.get(suffix, part)
                yield key_of(key, suffix), part.view(like.shape) if like.numel() == part.numel() else part
            for suffix in original.keys() - parts.keys():
                if self.layout.changes_nothing(suffix, original[suffix], matrices.scheme):
                    yield key_of(key, suffix), original[suffix]
        if self.source:
            yield from self._untouched(self.source, written)

    def _plain_tensors(self) -> Iterator[tuple[str, Tensor]]:
        joined, same = {}, self.source if self.is_as_source else None
        in_file = (self.places if self.places and same else self.skeleton).in_file
        for name, tensor in self.base.items():
            is_copy = tensor is self.base.get(self.skeleton.tied.get(name, "")) and not (same and name in same.headers)
            if (
                name in self.plan
                or is_copy
                or name in (getattr(self.skeleton.model, "_keys_to_ignore_on_save", None) or ())
            ):
                continue
            served = values.plain(tensor)
            values.refuse_nan(served, name)
            served = served.mT if name in self.held_transposed else served
            if isinstance(compat.local(tensor), QuantizedWeight):
                self.report.errors[name] = 0.0
                self.report.unpacked += [name] * (self.layout is not None)
            if self.skeleton.needs_others(name):
                joined[name] = served
            else:
                yield from in_file({name: served}).items()
        yield from in_file(joined).items()

    def _untouched(self, origin: source.Source, written: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Activations' scales, and tensors for which the class has no use. In another layout those are decoded."""
        parts, unused = origin.part_keys(), set(self._unused) - written
        scales = [key for key in origin.kept if key not in parts and key not in written and self.is_as_source]
        self.report.activation_scales = len(scales)
        yield from ((key, origin.kept[key]) for key in scales)
        try:
            if self.is_as_source:
                yield from ((key, origin.read(key)) for key in origin.headers if parts.get(key, key) in unused)
            else:
                yield from ((name, values.plain(origin.load(name, self.skeleton.dtype))) for name in sorted(unused))
        except (OSError, safetensors.SafetensorError):
            warn_once(f"lowbit leaves out tensors that the model does not use, as {origin.name} has lost them.")


def _holds_another_model(path: Path, config: Config) -> bool:
    """Then its tokenizer is outdated. Otherwise it may be one that the user has changed and saved."""
    try:
        earlier = json.loads((path / "config.json").read_bytes())
    except (OSError, ValueError):
        return False
    return any(earlier.get(key) != config.get(key) for key in ("model_type", "vocab_size"))


def _source_of(model: Any, skeleton: Skeleton, layout_name: str | None) -> source.Source | None:
    """A packed folder, such as a Trainer's checkpoint, names the one that it was first loaded from."""
    opened = vars(model).get(source.ATTRIBUTE)
    first = getattr(getattr(vars(model).get("hf_quantizer"), "quantization_config", None), "source", None)
    if not first or gguf.is_gguf_name(first) or (opened and not opened.is_packed):
        return opened
    try:
        return source.Source(first, skeleton.stem, {})
    except OSError as error:
        if layout_name is None:
            raise ValueError(f"The model came from {first}, which cannot be opened now. Name a layout.") from error
        return opened


def _is_linear_now(model: nn.Module, skeleton: Skeleton, name: str) -> bool:
    """bitsandbytes has turned GPT-2's layers into linear ones."""
    if not has_inputs_first(skeleton.owner(name)):
        return False
    owner, _, own = name.rpartition(".")
    module = model.get_submodule(owner)
    module = getattr(module, "base_layer", module)
    return isinstance(module, nn.Linear) and own == "weight"


def _parts_of(run: Run, skeleton: Skeleton) -> adapter.Parts:
    own = skeleton.model.state_dict().keys()
    if adapter.is_adapted(run.model):
        return adapter.take_apart(run.model, run.entries, own)
    if strange := own ^ run.entries.keys():
        raise ValueError(
            f"The model differs from its config in {min(strange)!r}, so it would not load. "
            "Add adapters with peft.get_peft_model, and leave other changes out."
        )
    return adapter.Parts(run.entries, {}, set())
