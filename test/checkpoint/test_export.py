import os

import pytest
import safetensors.torch
import torch
from helpers import WEIGHT_FORMATS, assert_same, run_python
from runs import Net, advance, build

import lowbit
from lowbit.checkpoint.drafts import drafting
from lowbit.tensor import serial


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


@pytest.mark.skipif(os.name != "posix", reason="kills a process")
def test_a_save_removes_the_drafts_of_killed_ones_and_no_other(tmp_path):
    code = """
        import os, signal, sys, torch, lowbit
        if not os.fork():
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            lowbit.save_safetensors({"weight": torch.zeros(9)}, sys.argv[1])
        os.wait()
    """
    run_python(code, tmp_path / "file")
    (killed,) = tmp_path.iterdir()
    (tmp_path / ".lowbit-mine").mkdir()
    with drafting(tmp_path) as running:
        lowbit.save_safetensors({"weight": torch.ones(9)}, tmp_path / "file")
        assert running.exists()
    assert not killed.exists()
    assert sorted(os.listdir(tmp_path)) == [".lowbit-mine", "file"]


@pytest.mark.parametrize("scale", [float("nan"), -1.0])
def test_damaged_scales_are_refused(scale, tmp_path):
    weight = lowbit.quantize(torch.randn(8, 128), "int8")
    weight.scales[2, 0] = scale
    lowbit.save_safetensors({"weight": weight}, tmp_path / "file")
    with pytest.raises(ValueError, match="scales that are negative or not finite"):
        lowbit.load_safetensors(tmp_path / "file")
    with pytest.raises(ValueError, match="scales that are negative or not finite"):
        serial.deserialize(serial.serialize(weight), torch.float32)


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("strides", [b"[1,   8]", b"[0,   1]", b"[64,  1]"])
def test_edited_strides_are_refused(has_checksum, strides):
    data = bytes(serial.serialize(lowbit.quantize(torch.randn(8, 128), "int8")).tolist())
    data = data.replace(b'"strides": [128, 1]', b'"strides": ' + strides)
    data = data if has_checksum else data.replace(b'"crc32"', b'"other"')
    with pytest.raises(ValueError, match="damaged"):
        serial.deserialize(torch.tensor(list(data), dtype=torch.uint8), torch.float32)
