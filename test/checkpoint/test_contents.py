"""Whatever is saved loads back equal, and whatever is wrong with a manifest is refused before anything changes."""

import collections
import copy
import functools
import json
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import assert_same, values
from runs import advance, build
from torch import nn

import lowbit
from lowbit import load_checkpoint, load_safetensors, save_checkpoint, save_safetensors
from lowbit.checkpoint import manifest, tree


def nested(depth):
    return functools.reduce(lambda inner, _: {"x": inner}, range(depth), 1)


def cycle():
    items = []
    items.append(items)
    return items


def zero_tensor():
    param = nn.Parameter(torch.ones(3))
    return torch.autograd.grad(param.sgn().sum(), param)[0]


def freed():
    tensor = torch.ones(3, 100)[1]
    tensor.untyped_storage().resize_(0)
    return tensor


TENSORS = {
    "negated": lambda: torch.tensor(1 + 2j).conj().imag,
    "conjugated": lambda: torch.tensor([1 + 2j]).conj(),
    "zeros without memory": zero_tensor,
    "expanded": lambda: torch.arange(3).expand(2, 3),
    "transposed": lambda: torch.randn(3, 4).t(),
    "at an offset": lambda: torch.randn(9)[4:],
    "empty": lambda: torch.zeros(0, 3, dtype=torch.int16),
    "bool": lambda: torch.tensor([True, False]),
    "quantized view": lambda: lowbit.quantize(torch.randn(9, 200), "nf4")[2:5, 3:].t(),
}
ARRAYS = [np.zeros((0, 3)), np.zeros((2, 0, 3), np.int8), np.array(2.5), np.array([2**64 - 1], np.uint64)]
ARRAYS += [np.array([np.nan, -np.inf, 0.1], np.float16), np.arange(6).reshape(2, 3).T, np.array([1], ">i4")]
OTHERS = [10**400, "\udc80", {(1, "a"): {2.5}}, collections.Counter("aab"), torch.Size([2]), nested(tree.MAX_DEPTH)]
REFUSED_TENSORS = {
    "sparse": lambda: torch.eye(2).to_sparse(),
    "meta": lambda: torch.ones(2, device="meta"),
    "freed": freed,
    "qint8": lambda: torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
}
REFUSED = REFUSED_TENSORS | {
    "masked array": lambda: np.ma.array([1, 2], mask=[0, 1]),
    "object array": lambda: np.array([None]),
    "time": lambda: np.datetime64(1, "ns"),
    "tensor as a key": lambda: {torch.ones(1): 1},
    "tensor in a set": lambda: {(torch.ones(1),)},
    "named tuple": lambda: collections.namedtuple("Point", "x")(1),
    "cycle": cycle,
    "too deep": lambda: nested(tree.MAX_DEPTH + 1),
    "too long": lambda: 10**5000,
    "split character": lambda: chr(0xD83D) + chr(0xDE00),
}


def through_checkpoint(extra, path):
    save_checkpoint(path, nn.Linear(2, 2), extra=extra)
    return load_checkpoint(path, nn.Linear(2, 2))


def through_safetensors(state, path):
    save_safetensors(state, path / "file")
    return load_safetensors(path / "file")


@pytest.mark.parametrize("route", [through_checkpoint, through_safetensors])
@pytest.mark.parametrize("name", TENSORS)
def test_tensors_load_back_equal(name, route, tmp_path):
    tensor = TENSORS[name]()
    assert_same(route({"x": tensor}, tmp_path), {"x": tensor})


@pytest.mark.parametrize("array", ARRAYS)
def test_arrays_load_back_equal(array, tmp_path):
    loaded = through_checkpoint(array, tmp_path)
    assert (loaded.shape, loaded.dtype.name) == (array.shape, array.dtype.name)
    np.testing.assert_array_equal(loaded, array)


@pytest.mark.parametrize("number", range(len(OTHERS)))
def test_other_values_load_back_equal(number, tmp_path):
    loaded = through_checkpoint(OTHERS[number], tmp_path)
    assert (type(loaded), loaded) == (type(OTHERS[number]), OTHERS[number])


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_not_load_back_equal_is_refused(name, tmp_path):
    through_checkpoint("earlier", tmp_path)
    with pytest.raises((TypeError, ValueError), match="Cannot save .*extra"):
        through_checkpoint(REFUSED[name](), tmp_path)
    assert load_checkpoint(tmp_path, nn.Linear(2, 2)) == "earlier"


def test_a_weight_in_extra_is_saved_as_it_is_and_names_cannot_clash(tmp_path):
    model, optimizer = advance(*build("bf16+32"), 1)
    extra = {"best": model.up.weight, "a/b": torch.ones(1), "a": {"b": torch.ones(2)}, "a/b#": torch.ones(3)}
    save_checkpoint(tmp_path, model, optimizer, extra)
    assert_same(load_checkpoint(tmp_path, model, optimizer), extra)


@pytest.mark.parametrize(
    "state",
    [
        *(lambda make=make: {"x": make()} for make in REFUSED_TENSORS.values()),
        lambda: {"w.scales": torch.ones(3), "w": lowbit.quantize(torch.ones(4, 128), "nf4")},
        lambda: {"w": lowbit.quantize(torch.ones(4, 128), "nf4"), "w.codes": torch.ones(3)},
        lambda: {"__metadata__": torch.ones(1)},
        lambda: {1: torch.ones(1)},
        lambda: {"x": torch.ones(1, dtype=torch.complex128)},
    ],
)
def test_safetensors_refuses_what_it_would_lose_and_keeps_the_earlier_file(state, tmp_path):
    through_safetensors({"earlier": torch.ones(1)}, tmp_path)
    with pytest.raises((TypeError, ValueError, KeyError)):
        save_safetensors(state(), tmp_path / "file")
    assert [list(load_safetensors(path)) for path in tmp_path.iterdir()] == [["earlier"]]


def test_safetensors_tells_views_of_one_memory_apart(tmp_path):
    number, weight = torch.tensor([1 + 2j]), lowbit.quantize(torch.randn(4, 128), "int8")
    state = {"a": number.imag, "b": number.conj().imag, "c": weight[:2], "d": weight[2:], "e": weight[:2]}
    loaded = through_safetensors(state, tmp_path)
    assert_same({name: values(each) for name, each in loaded.items()}, {name: values(state[name]) for name in state})
    assert loaded["e"] is loaded["c"]


@pytest.mark.parametrize("header", ["{", "[]", '{"ties": {"a": "b"}}', '{"quantized": {"x": {}}}', "[" * 100_000])
def test_damaged_safetensors_metadata_is_named(header, tmp_path):
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "file", {"lowbit": header})
    with pytest.raises(ValueError, match="is damaged"):
        load_safetensors(tmp_path / "file")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    save_checkpoint(path, *advance(*build("fp8"), 2), {"array": np.ones(2)})
    return path, json.loads((path / "manifest.json").read_bytes())["contents"]


def is_refused(path, data, run):
    """The manifest has a right checksum, as one that a faulty tool has edited would."""
    (path / "manifest.json").write_bytes(data)
    before = copy.deepcopy([each.state_dict() for each in run])
    try:
        load_checkpoint(path, *run)
    except (ValueError, FileNotFoundError):
        assert_same([each.state_dict() for each in run], before)
        return True
    return False


def chunk_of(contents, name="model/up.weight"):
    return contents["tensors"][name]["chunks"][0]


SECOND_MOMENT = "optimizers/0/state/up.weight/exp_avg_sq"
FAULTS = {
    "no chunks": lambda c: c["tensors"]["model/up.weight"].update(chunks=[]),
    "a chunk twice": lambda c: c["tensors"]["model/up.weight"]["chunks"].append(chunk_of(c)),
    "a shifted chunk": lambda c: chunk_of(c).update(offsets=[1, 0]),
    "a negative offset": lambda c: chunk_of(c)["quantized"].update(offset=-1),
    "a far offset": lambda c: chunk_of(c)["quantized"].update(offset=1),
    "negative strides": lambda c: chunk_of(c)["quantized"].update(strides=[-33, 1]),
    "an unknown codec": lambda c: chunk_of(c)["quantized"].update(codec="other"),
    "a state's codec in a weight": lambda c: chunk_of(c)["quantized"].update(codec="e4m3"),
    "another layout": lambda c: chunk_of(c)["quantized"].update(layout=[130, 33]),
    "a huge buffer": lambda c: chunk_of(c)["buffers"]["codes"].update(shape=[1, 2**50]),
    "a shifted buffer": lambda c: chunk_of(c)["buffers"]["codes"].update(start=0),
    "a file elsewhere": lambda c: chunk_of(c).update(file="../secret"),
    "a negative second moment": lambda c: c["tensors"].update(
        {SECOND_MOMENT: c["tensors"][SECOND_MOMENT.removesuffix("_sq")]}
    ),
    "an array of objects": lambda c: c.update(extra={"array": ["O", [1]]}),
    "deep nesting": lambda c: c.update(extra=functools.reduce(lambda x, _: {"list": [x]}, range(300), 1)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_manifest_is_refused(name, saved):
    path, contents = saved[0], copy.deepcopy(saved[1])
    FAULTS[name](contents)
    assert is_refused(path, manifest.serialize(contents), advance(*build("fp8", seed=1), 1))


def test_a_manifest_too_deep_to_parse_is_refused(saved):
    assert is_refused(saved[0], b"[" * 1_000_000, build("fp8"))


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places_in(node[key])


def test_any_edit_of_a_manifest_loads_or_is_refused_whole(saved):
    generator, refusals = random.Random(0), 0
    run = advance(*build("fp8", seed=1), 1)
    for _ in range(300):
        contents = copy.deepcopy(saved[1])
        container, key = generator.choice(list(places_in(contents)))
        container[key] = generator.choice([None, -1, 0, 2**70, 0.5, "x", [], {}, [[1]], {"list": []}])
        if generator.random() < 0.2:
            del container[key]
        if is_refused(saved[0], manifest.serialize(contents), run):
            refusals += 1
        else:
            run = advance(*build("fp8", seed=1), 1)
    assert refusals > 200
