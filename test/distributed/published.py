"""Scenarios with published formats under FSDP2, where a shared scale's blocks lie on several ranks."""

import pytest
import torch
from distributed.common import Net, assert_equal_on_all_ranks, batch, exact, line, push, scenario
from helpers import assert_same, drift
from torch.distributed.fsdp import fully_shard

import lowbit
from lowbit.optim import AdamW8bit

FORMATS = {
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "tiles": {"format": "fp8", "block_size": (128, 128)},
    "tensor": {"format": "int4", "block_size": "tensor", "zero_point": True},
}


def sharded(model, layers):
    for module in (*layers, model):
        fully_shard(module, mesh=line())
    return model


@scenario(FORMATS)
def published_formats_train_and_resume(path, name):
    def start(is_sharded, seed=0):
        torch.manual_seed(seed)
        model = lowbit.quantize_(Net(), **FORMATS[name])
        return model, AdamW8bit((sharded(model, list(model.children())) if is_sharded else model).parameters(), lr=5e-3)

    run, single, resumed, whole = start(True), start(False), start(True, seed=1), start(False, seed=1)
    assert_same(run[0](batch(run[0], 0)), single[0](batch(run[0], 0)))
    run[0].reshard()
    assert drift(*(exact(each).values() for each in (push(*run, 6), push(*single, 6), start(False)))) < 0.25
    lowbit.save_checkpoint(path, *run)
    for each in (resumed, whole):
        lowbit.load_checkpoint(path, *each)
    assert drift(*(exact(each).values() for each in (whole, run, start(False)))) < 0.02
    assert_same(exact(push(*resumed, 3, 6)), exact(push(*run, 3, 6)))


@scenario(FORMATS, worlds=[3])
def a_sharded_model_exports_what_its_layers_see(path, name):
    pytest.importorskip("transformers")
    from pretrained_models import logits, new_model

    lowbit.export_pretrained(
        lowbit.quantize_(new_model(dtype=torch.bfloat16), **FORMATS[name]), path / "in", "compressed-tensors"
    )
    model = lowbit.load_pretrained(path / "in")
    lowbit.export_pretrained(sharded(model, model.model.layers), path / "same")
    assert (path / "same/model.safetensors").read_bytes() == (path / "in/model.safetensors").read_bytes()
    push(model, AdamW8bit(model.parameters(), lr=1e-2), 6)
    assert lowbit.export_pretrained(model, path / "out").largest_error == 0
    assert_same(logits(lowbit.load_pretrained(path / "out")), served := logits(model))
    assert_equal_on_all_ranks({"logits": served})
