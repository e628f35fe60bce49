"""Writes the golden files of the current format version: `PYTHONPATH=test python test/golden/write.py`.

Run it once for each new version. The files of a released version never change.
"""

import copy
import itertools
import pickle
from pathlib import Path

import torch
from helpers import FORMATS, train
from safetensors.torch import save_file
from torch import nn

import lowbit
from lowbit.formats.catalog import FORMAT_VERSION
from lowbit.tensor import serial

WEIGHT_FORMATS = {1: ["fp8", "int8", "nf4", "fp4"], 2: ["fp8", "int8", "nf4", "fp4", "int12"]}  # by version
WEIGHT_FORMATS[3] = WEIGHT_FORMATS[2]


def build(version):
    """Uses every codec, both layouts and every form of master weight."""
    torch.manual_seed(0)
    shapes = {"fp8": (31, 133), "int8": (133, 31), "nf4": (31, 133), "fp4": (133, 31), "32": (5,), "24": (5,)}
    shapes |= {"int12": (31, 133)} if version > 1 else {}
    formats = WEIGHT_FORMATS[version]
    model = nn.ParameterDict({name: torch.randn(shape).bfloat16() for name, shape in shapes.items()})
    for format in formats:
        model[format] = nn.Parameter(lowbit.quantize(model[format], format))
    groups = [{"params": [model[weights]], "state_format": state} for weights, state in zip(formats, FORMATS)]
    groups += [{"params": [model[str(bits)]], "master_weight_bits": bits} for bits in (32, 24)]
    model["fp16"] = nn.Parameter(torch.randn(5).half())
    groups += [{"params": [model["fp16"]], "master_weight_bits": 32}]
    groups += [{"params": [model["int12"]], "state_format": "4bit"}] if version > 1 else []
    if version > 2:
        for format, bits in itertools.product(formats, (4, 8)):
            weight = lowbit.quantize(torch.randn(3, 133).bfloat16(), format, residual_bits=bits)
            model[f"{format}+{bits}"] = nn.Parameter(weight)
            groups.append({"params": [model[f"{format}+{bits}"]]})
    return model, lowbit.optim.AdamW8bit(groups, lr=0.01)


def build_converted():
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(31, 133).bfloat16()])
    return model, lowbit.quantize_optimizer_(torch.optim.RMSprop(model.parameters(), momentum=0.9), "4bit")


def decoded(value):
    return {
        name: tensor.dequantize(torch.float32) if hasattr(tensor, "codes") else tensor for name, tensor in value.items()
    }


def contents(model, optimizer):
    state = {number: decoded(each) for number, each in optimizer.state_dict()["state"].items()}
    return {"weights": lowbit.full_precision_state_dict(model, optimizer), "state": state}


def write_whole_objects(folder):
    """Only version 1 has this file. It is as multiprocessing and `torch.save(optimizer)` write it."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(133, 31, bias=False) for _ in range(4)))
    params = [[layer.weight] for layer in lowbit.quantize_(model, "int8", preserve_init=True)]
    optimizers = [
        lowbit.optim.AdamW4bit(params[0], master_weight_bits=32),
        lowbit.optim.SGD8bit(params[1], momentum=0.9, master_weight_bits=32),
        lowbit.optim.LionFp8(params[2], master_weight_bits=32),
        lowbit.quantize_optimizer_(torch.optim.RMSprop(params[3]), "8bit", master_weight_bits=32),
    ]
    for optimizer in optimizers:
        train(optimizer, 3).zero_grad()
    saved = copy.deepcopy([model, optimizers])
    expected = {"saved": copy.deepcopy([contents(model, optimizer) for optimizer in optimizers])}
    expected["continued"] = lowbit.full_precision_state_dict(model, [train(each, 5, start=3) for each in optimizers])
    (folder / "whole.pickle").write_bytes(pickle.dumps([*saved, expected]))


if __name__ == "__main__":
    folder = Path(__file__).parent / f"v{FORMAT_VERSION}"
    folder.mkdir()
    model, optimizer = build(FORMAT_VERSION)
    train(optimizer, 3)
    values = torch.randn(2, 300) * torch.logspace(-9, 0, 300)
    values[0].abs_()
    mixed = {format: lowbit.QuantizedState.from_tensor(values, format, signed=None) for format in FORMATS}
    mixed["average"] = model["int12"].detach()[:3].clone().lerp_(model["int8+8"].detach(), 0.25)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "mixed": mixed}, folder / "state_dicts.pt"
    )
    lowbit.save_checkpoint(folder / "checkpoint", model, optimizer, {"step": 3})
    lowbit.save_safetensors(model.state_dict(), folder / "model.safetensors")
    packed = {name: serial.serialize(model.state_dict()[name]) for name in WEIGHT_FORMATS[FORMAT_VERSION]}
    save_file(packed, folder / "pretrained.safetensors")
    shown = decoded(model.state_dict())
    torch.save(contents(model, optimizer) | {"mixed": decoded(mixed), "shown": shown}, folder / "expected.pt")

    model, optimizer = build_converted()
    train(optimizer, 3)
    saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "expected": contents(model, optimizer)}
    torch.save(saved, folder / "converted.pt")
    lowbit.save_checkpoint(folder / "converted", model, optimizer)
