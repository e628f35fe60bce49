"""Drops, adds and renames tensors and settings in each layout. The result is the right model or a clear error."""

import random
import shutil
from functools import partial

import published_folders as folders
import pytest
import release_folders as releases
import torch
from helpers import ROOT, assert_same
from release_folders import edit_config, edit_tensors

import lowbit

LAYOUTS = {
    "compressed-tensors": partial(folders.compressed_tensors, preset="W4A16_ASYM"),
    "nvfp4": partial(folders.compressed_tensors, preset="NVFP4A16"),
    "fp8": partial(folders.fine_grained_fp8, kind="mixtral"),
    "mxfp4": folders.gpt_oss,
    "modelopt": folders.modelopt,
    "bitsandbytes": partial(folders.bitsandbytes, quant_type="nf4", use_double_quant=True),
    "gptq": partial(shutil.copytree, ROOT / "test/golden/gptq/gptq-4"),
    "awq": partial(shutil.copytree, ROOT / "test/golden/gptq/awq-4"),
    "fbgemm_fp8": releases.fbgemm,
    "experts one by one": releases.llama4,
}
ENDINGS = ["weight_scale", "weight_scale_2", "weight_zero_point", "weight_global_scale", "scales", "bias", "rotation"]


def changed_tensors(state, choose):
    key, change = choose(sorted(state)), choose(["drop", "add", "rename"])
    other = f"{key.rpartition('.')[0]}.{choose(ENDINGS)}"
    other = f"{other}_too" if other in state else other
    tensor = torch.full((1,), 3.0) if change == "add" else state.pop(key)
    state.update({} if change == "drop" else {other: tensor})
    return change, key, other


def changed_settings(config, choose):
    def all_dicts(content):
        return [content, *(x for each in content.values() if isinstance(each, dict) and each for x in all_dicts(each))]

    own = choose([config, *3 * all_dicts(config["quantization_config"])])
    key, change = "quantization_config" if own is config else choose(sorted(own)), choose(["drop", "add", "rename"])
    value = 3 if change == "add" else own.pop(key)
    own.update({} if change == "drop" else {f"{key}_2": value})
    return change, key


def values_of(folder):
    model = lowbit.load_pretrained(folder)
    return {name: x.dequantize(torch.float32) if hasattr(x, "format") else x for name, x in model.named_parameters()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_changed_folder_gives_the_right_model_or_a_clear_error(layout, tmp_path):
    LAYOUTS[layout](source := tmp_path / "source")
    expected, choose, errors = values_of(source), random.Random(layout).choice, []
    for trial in range(24):
        folder, done = shutil.copytree(source, tmp_path / str(trial)), []
        edit, change = (edit_tensors, changed_tensors) if trial % 2 else (edit_config, changed_settings)
        edit(folder, lambda content, change=change, done=done: done.append(change(content, choose)))
        try:
            found = values_of(folder)
        except (NotImplementedError, ValueError) as error:
            errors.append(str(error))
        else:
            print(done)
            assert_same(found, expected)
    assert errors
    assert [each for each in errors if "lowbit cannot load" not in each and str(tmp_path) not in each] == []
