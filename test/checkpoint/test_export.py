import pytest
import safetensors.torch
import torch
from helpers import WEIGHT_FORMATS, assert_same
from runs import Net, advance, build

import lowbit


def test_the_full_precision_state_dict_is_plain_tied_and_from_the_masters(tmp_path):
    model, optimizer = advance(*build("nf4+32"), 3)
    exported = lowbit.full_precision_state_dict(model, optimizer)
    assert list(exported) == list(model.state_dict())
    assert {(type(value), value.dtype) for value in exported.values()} == {
        (torch.Tensor, torch.float32),
        (torch.Tensor, torch.int64),
    }
    assert exported["head.weight"] is exported["embedding.weight"]
    assert_same(exported["up.weight"], optimizer.state[model.up.weight]["master_weight"])
    assert_same(exported["norm.running_var"], model.norm.running_var.float())

    lowbit.save_safetensors(exported, tmp_path / "model.safetensors")
    plain = Net()
    safetensors.torch.load_model(plain, tmp_path / "model.safetensors")
    advance(model, optimizer, 1)
    assert_same(dict(plain.state_dict()), exported)


@pytest.mark.parametrize("format", WEIGHT_FORMATS)
def test_packed_weights_round_trip_through_safetensors(format, tmp_path):
    model, other, path = (
        lowbit.quantize_(Net(), format),
        lowbit.quantize_(Net(), format),
        tmp_path / "model.safetensors",
    )
    lowbit.save_safetensors(model.state_dict(), path)
    assert sum(tensor.nbytes for tensor in safetensors.torch.load_file(path).values()) == (
        lowbit.memory_report(model).bytes["weights"] + sum(buffer.nbytes for buffer in model.buffers())
    )
    other.load_state_dict(lowbit.load_safetensors(path))
    assert_same(other.state_dict(), model.state_dict())
    assert_same(other(torch.arange(5)), model(torch.arange(5)))
