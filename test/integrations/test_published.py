"""Each published layout goes in, trains and comes out. Its owner's library gives the logits at both ends."""

import json
import shutil
from functools import partial

import published_folders as folders
import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_same, relative_error, run_python
from pretrained_models import TOKENS, logits, loss_of, new_model, published, trainer_for
from release_folders import config_in, edit_tensors, tensors_in

import lowbit

pytest.importorskip("bitsandbytes")
pytest.importorskip("compressed_tensors")
pytest.importorskip("modelopt")
pytestmark = [pytest.mark.xdist_group("published"), pytest.mark.filterwarnings("ignore:The export is sound")]

ct = partial(partial, folders.compressed_tensors)
# Each with the format that it has in lowbit.
CASES = {
    "W4A16 clipped": (ct(preset="W4A16", clip=0.7), "int4"),
    "W4A16 zero points": (ct(preset="W4A16_ASYM"), "int4"),
    "W4A16 experts": (ct(preset="W4A16", kind="mixtral"), "int4"),
    "W8A16": (ct(preset="W8A16", kind="tied"), "int8"),
    "FP8 by tensor": (ct(preset="FP8"), "fp8"),
    "FP8 by tensor experts": (ct(preset="FP8", kind="mixtral"), "fp8"),
    "FP8 by row": (ct(preset="FP8_DYNAMIC", kind="uneven"), "fp8"),
    "FP8 by block": (ct(preset="FP8_BLOCK"), "fp8"),
    "MXFP4": (ct(preset="MXFP4A16", kind="uneven"), "mxfp4"),
    "MXFP8": (ct(preset="MXFP8A16"), "mxfp8"),
    "NVFP4": (ct(preset="NVFP4A16", kind="uneven"), "nvfp4"),
    "NVFP4 experts, not for transformers": (ct(preset="NVFP4A16", kind="mixtral"), "nvfp4"),
    "block experts, not for transformers": (ct(preset="FP8_BLOCK", kind="mixtral"), "fp8"),
    "zero point experts, not for transformers": (ct(preset="W4A16_ASYM", kind="mixtral"), "int4"),
    "fine-grained": (folders.fine_grained_fp8, "fp8"),
    "fine-grained experts": (partial(folders.fine_grained_fp8, kind="mixtral"), "fp8"),
    "fine-grained powers of two": (partial(folders.fine_grained_fp8, scale_fmt="ue8m0"), "fp8"),
    "ModelOpt": (folders.modelopt, "nvfp4"),
    "ModelOpt experts": (partial(folders.modelopt, kind="mixtral"), "nvfp4"),
    "gpt-oss": (folders.gpt_oss, "mxfp4"),
    "NF4": (partial(folders.bitsandbytes, quant_type="nf4"), "nf4"),
    "NF4 twice": (partial(folders.bitsandbytes, quant_type="nf4", use_double_quant=True, kind="uneven"), "nf4"),
    "NF4 GPT-2": (partial(folders.bitsandbytes, quant_type="nf4", kind="gpt2"), "nf4"),
    "FP4": (partial(folders.bitsandbytes, quant_type="fp4", quant_storage="bfloat16"), "bnb-fp4"),
}
# Models that are quantized here: the kind, the arguments of `quantize_`, and the layout.
OWN = {
    "int4": ("uneven", {"format": "int4"}, "compressed-tensors"),
    "int4 experts": ("mixtral", {"format": "int4"}, "compressed-tensors"),
    "nvfp4 experts, not for transformers": ("mixtral", {"format": "nvfp4"}, "compressed-tensors"),
    "int4 zero points": ("llama", {"format": "int4", "block_size": 128, "zero_point": True}, "compressed-tensors"),
    "int4 ragged groups": ("uneven", {"format": "int4", "block_size": 128}, "compressed-tensors"),
    "int8 by tensor": ("llama", {"format": "int8", "block_size": "tensor", "zero_point": True}, "compressed-tensors"),
    "mxfp4": ("llama", {"format": "mxfp4"}, "compressed-tensors"),
    "mxfp8": ("llama", {"format": "mxfp8"}, "compressed-tensors"),
    "nvfp4": ("llama", {"format": "nvfp4"}, "compressed-tensors"),
    "fp8 tiles": ("llama", {"format": "fp8", "block_size": (128, 128)}, "compressed-tensors"),
    "fp8 fine-grained": ("mixtral", {"format": "fp8", "block_size": (128, 128)}, "fp8"),
    "bnb-fp4": ("llama", {"format": "bnb-fp4"}, "bitsandbytes"),
    "nvfp4 for ModelOpt": ("llama", {"format": "nvfp4"}, "modelopt"),
    "plain": ("mixtral", {"format": "nvfp4"}, "plain"),
}
BF16_ERROR = 0.012  # of logits that are computed in BF16


def quantized_weights(model):
    return [param for param in model.parameters() if isinstance(param, lowbit.QuantizedWeight)]


def fit(model, parameters=None, steps=6):
    """At a rate that makes scales grow."""
    optimizer = lowbit.optim.AdamW8bit(parameters or model.parameters(), lr=3e-3)
    for _ in range(steps):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each case: its folder, the model's logits before and after training, and the export's report."""
    root, found = tmp_path_factory.mktemp("published"), {}
    for name, (write, _) in CASES.items():
        write(root / name / "in")
        model = lowbit.load_pretrained(root / name / "in")
        lowbit.export_pretrained(model, root / name / "untrained" / "again")
        before = logits(model)
        fit(model, quantized_weights(model))
        found[name] = root / name, model, before, lowbit.export_pretrained(model, root / name / "out")
    for name, (kind, options, layout) in OWN.items():
        model = fit(lowbit.quantize_(new_model(kind, torch.bfloat16), **options))
        found[name] = root / name, model, None, lowbit.export_pretrained(model, root / name / "out", layout)
    torch.save(TOKENS, root / "tokens.pt")
    run_python(folders.OPEN, root)
    return found


@pytest.mark.parametrize("name", CASES)
def test_it_goes_in_trains_and_comes_out(name, runs):
    folder, model, before, report = runs[name]
    assert {each.format for each in quantized_weights(model)} == {CASES[name][1]}
    assert relative_error(before, torch.load(folder / "in/logits.pt")) < BF16_ERROR
    assert relative_error(logits(model), torch.load(folder / "out/logits.pt")) < BF16_ERROR
    assert relative_error(logits(model), before) > 0.2
    assert (report.largest_error, report.unpacked) == (0, [])
    assert config_in(folder / "out")["quantization_config"] == config_in(folder / "in")["quantization_config"]
    again = lowbit.load_pretrained(folder / "out")
    assert_same(*([each.dequantize(torch.float32) for each in quantized_weights(x)] for x in (again, model)))


@pytest.mark.parametrize("name", CASES)
def test_an_untrained_model_goes_back_byte_for_byte(name, runs):
    first, second = (runs[name][0] / each / "model.safetensors" for each in ("in", "untrained/again"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("name", OWN)
def test_a_model_that_was_quantized_here_exports_exactly(name, runs):
    folder, model, _, report = runs[name]
    assert (report.largest_error, report.unpacked, report.layout) == (0, [], OWN[name][2])
    assert ("not transformers" in report.readers) == ("not for transformers" in name)
    assert relative_error(logits(model), torch.load(folder / "out/logits.pt")) < BF16_ERROR
    assert_same(logits(lowbit.load_pretrained(folder / "out")), logits(model))


def test_layers_that_a_server_joins_get_one_tensor_scale(tmp_path):
    model = new_model()
    model.model.layers[0].self_attn.k_proj.weight.data *= 4
    lowbit.export_pretrained(lowbit.quantize_(model, "nvfp4"), tmp_path, "compressed-tensors")
    file = tensors_in(tmp_path)
    assert len({file[f"model.layers.0.self_attn.{x}_proj.weight_global_scale"].item() for x in "qkv"}) == 1
    assert_same(logits(lowbit.load_pretrained(tmp_path, dtype=torch.float32)), logits(model))


def sharded_with_extras(folder):
    folders.compressed_tensors(folder, "FP8", activations=True)
    state = tensors_in(folder) | {"model.mtp.weight": torch.ones(3, 3)}
    state |= {key.replace("layers.0", "layers.1"): x.clone() for key, x in state.items() if "0.mlp.up_proj" in key}
    (folder / "model.safetensors").unlink()
    files = {key: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, key in enumerate(state)}
    for file in set(files.values()):
        safetensors.torch.save_file({key: state[key] for key in state if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_shards_activation_scales_unused_tensors_and_the_tokenizer_go_back(dtype, tmp_path):
    source = sharded_with_extras(tmp_path / "in")
    report = lowbit.export_pretrained(lowbit.load_pretrained(source, dtype=dtype), tmp_path / "out")
    assert "8 scales for activations are unchanged" in str(report)
    assert "vLLM" in str(report)
    assert config_in(tmp_path / "out")["dtype"] == "bfloat16"
    for file in [*source.glob("*.safetensors"), source / "tokenizer_config.json"]:
        assert (tmp_path / "out" / file.name).read_bytes() == file.read_bytes()


def test_the_source_is_not_needed_after_the_load(runs, tmp_path):
    source = shutil.copytree(runs["NF4 twice"][0] / "in", tmp_path / "in")
    model, expected = lowbit.load_pretrained(source), (source / "model.safetensors").read_bytes()
    shutil.rmtree(source)
    lowbit.export_pretrained(model, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").read_bytes() == expected


@pytest.mark.parametrize("name", ["W4A16 experts", "FP8 by block", "gpt-oss"])
def test_the_trainer_resumes_exactly_and_its_checkpoint_exports_in_the_first_layout(name, runs, tmp_path):
    source, optimizer = runs[name][0] / "in", (lowbit.optim.AdamW8bit, {"lr": 3e-3})
    whole, resumed = lowbit.load_pretrained(source), lowbit.load_pretrained(source)
    before = loss_of(whole)
    trainer_for(whole, tmp_path / "whole", optimizer).train()
    trainer_for(resumed, tmp_path / "resumed", optimizer).train(tmp_path / "whole/checkpoint-3")
    assert loss_of(whole) < before - 0.2
    assert_same(resumed.state_dict(), whole.state_dict())
    lowbit.export_pretrained(whole, tmp_path / "first")
    lowbit.export_pretrained(lowbit.load_pretrained(tmp_path / "whole/checkpoint-8"), tmp_path / "second")
    assert (tmp_path / "first/model.safetensors").read_bytes() == (tmp_path / "second/model.safetensors").read_bytes()
    assert config_in(tmp_path / "second")["quantization_config"] == config_in(source)["quantization_config"]


@pytest.mark.parametrize("name", ["gpt-oss", "NF4 GPT-2"])
def test_weights_that_are_held_transposed_leave_in_the_models_own_shape(name, runs, tmp_path):
    model = lowbit.load_pretrained(runs[name][0] / "in")
    expected = logits(model)
    lowbit.export_pretrained(model, tmp_path, "plain")
    assert relative_error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected) < BF16_ERROR
    assert relative_error(logits(lowbit.dequantize_(model)), expected) < BF16_ERROR


def test_a_format_converts_any_folder(runs, tmp_path):
    source = runs["fine-grained experts"][0] / "in"
    model, expected = lowbit.load_pretrained(source, "mxfp4"), lowbit.quantize_(lowbit.load_pretrained(source), "mxfp4")
    assert_same(model.state_dict(), expected.state_dict())
    assert lowbit.export_pretrained(model, tmp_path / "out").layout == "compressed-tensors"
    plain = published(tmp_path, "gpt-oss")
    assert not quantized_weights(lowbit.load_pretrained(plain))
    model = lowbit.load_pretrained(plain, "mxfp4")
    assert lowbit.export_pretrained(model, tmp_path / "out").layout == "plain"
    with pytest.warns(UserWarning, match="cannot hold 4"):  # the attention's
        assert lowbit.export_pretrained(model, tmp_path / "out", "mxfp4").largest_error == 0
    assert_same(logits(lowbit.load_pretrained(tmp_path / "out")), logits(model))


def test_another_head_and_the_arguments_of_from_pretrained(runs):
    auto = transformers.AutoModelForSequenceClassification
    model = lowbit.load_pretrained(
        runs["MXFP8"][0] / "in", model_class=auto, num_labels=5, residual_bits=8, device_map="cpu"
    )
    assert (type(model.score.weight), len(model.score.weight)) == (torch.nn.Parameter, 5)
    assert {each.residual_bits for each in quantized_weights(model)} == {8}


@pytest.mark.parametrize("name", ["NF4 twice", "NF4 GPT-2", "FP4"])
def test_quantize_converts_a_live_bitsandbytes_model(name, runs, tmp_path):
    folder, _, before, _ = runs[name]
    model = lowbit.quantize_(transformers.AutoModelForCausalLM.from_pretrained(folder / "in"), CASES[name][1])
    assert relative_error(logits(model), before) < BF16_ERROR
    assert loss_of(model) - 0.2 > loss_of(fit(model))
    report = lowbit.export_pretrained(model, tmp_path)
    assert (report.layout, report.largest_error) == ("bitsandbytes", 0)


def test_a_new_head_is_listed_as_plain_and_a_converted_checkpoint_keeps_its_layout(runs, tmp_path):
    source, auto = runs["W4A16 clipped"][0] / "in", transformers.AutoModelForSequenceClassification
    model, info = lowbit.load_pretrained(source, model_class=auto, output_loading_info=True)
    assert info["missing_keys"] == {"score.weight"}
    assert lowbit.export_pretrained(model, tmp_path / "out").largest_error == 0
    assert "score" in config_in(tmp_path / "out")["quantization_config"]["ignore"]
    lowbit.load_pretrained(source, "nvfp4").save_pretrained(tmp_path / "packed")
    assert (
        lowbit.export_pretrained(lowbit.load_pretrained(tmp_path / "packed"), tmp_path / "out").layout
        == "compressed-tensors"
    )


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
def test_a_model_with_nan_does_not_replace_its_source(name, runs, tmp_path):
    source = shutil.copytree(runs["MXFP4"][0] / "in", tmp_path / "in")
    model, before = lowbit.load_pretrained(source), (source / "model.safetensors").read_bytes()
    model.get_parameter(name).data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=f"{name}' holds NaN"):
        lowbit.export_pretrained(model, source)
    assert (source / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(("vocabulary", "expected"), [(64, "the user's"), (72, "{}")])
def test_only_another_models_tokenizer_is_replaced(vocabulary, expected, tmp_path):
    new_model(vocab_size=vocabulary).save_pretrained(tmp_path / "out")
    (tmp_path / "out/tokenizer_config.json").write_text("the user's")
    lowbit.export_pretrained(lowbit.load_pretrained(sharded_with_extras(tmp_path / "in")), tmp_path / "out")
    assert (tmp_path / "out/tokenizer_config.json").read_text() == expected


def test_weights_that_the_model_has_under_other_names_are_refused(runs, tmp_path):
    folder = shutil.copytree(runs["MXFP4"][0] / "in", tmp_path / "in")
    edit_tensors(folder, lambda x: x.update({k.replace("up_proj", "up"): x.pop(k) for k in list(x) if "up_proj" in k}))
    with pytest.raises(NotImplementedError, match="has no place for, while it lacks.*up_proj"):
        lowbit.load_pretrained(folder)


def edit_config(folder, change):
    config = config_in(folder)
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


UP = "model.layers.0.mlp.up_proj.weight"
CONFIG_FAULTS = {
    "HQQ": lambda x: x.update(quant_method="hqq"),
    "reordered groups": lambda x: x["config_groups"]["group_0"]["weights"].update(actorder="group"),
    "sparsity": lambda x: x.update(sparsity_config={"format": "sparse-24-bitmask"}),
    "transforms": lambda x: x.update(transform_config={"config_groups": {"u": {}}}),
    "3-bit int": lambda x: x["config_groups"]["group_0"]["weights"].update(num_bits=3),
    "is damaged.*scales have the shape": lambda x: x["config_groups"]["group_0"]["weights"].update(group_size=32),
}
TENSOR_FAULTS = {
    "up_proj.weight_packed' in .* other parts are missing": lambda x: x.pop(f"{UP}_scale"),
    "up_proj.*its part '_shape' is missing": lambda x: x.pop(f"{UP}_shape"),
    "up_proj.*codes have the shape": lambda x: x.update({f"{UP}_packed": x[f"{UP}_packed"][:-1]}),
    "g_idx": lambda x: x.update({f"{UP}_g_idx": torch.zeros(128)}),
}


@pytest.mark.parametrize("message", [*CONFIG_FAULTS, *TENSOR_FAULTS, "model.safetensors is damaged"])
def test_what_cannot_be_loaded_is_refused_by_name_before_a_weight_is_read(message, runs, tmp_path, monkeypatch):
    folder = shutil.copytree(runs["W4A16 clipped"][0] / "in", tmp_path / "in")
    if message in CONFIG_FAULTS:
        edit_config(folder, CONFIG_FAULTS[message])
    elif message in TENSOR_FAULTS:
        edit_tensors(folder, TENSOR_FAULTS[message])
    else:
        (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    monkeypatch.delattr(lowbit.pretrained.load.source.Source, "load")
    with pytest.raises((NotImplementedError, ValueError), match=message):
        lowbit.load_pretrained(folder)


@pytest.mark.parametrize("scale", [torch.nan, torch.inf])
def test_a_bad_scale_is_named(scale, runs, tmp_path):
    folder = shutil.copytree(runs["W4A16 clipped"][0] / "in", tmp_path / "in")
    edit_tensors(folder, lambda x: x[f"{UP}_scale"][3].fill_(scale))
    with pytest.raises(ValueError, match="up_proj.*negative or not finite"):
        lowbit.load_pretrained(folder)


@pytest.mark.parametrize("layout", ["plain", "bitsandbytes"])
def test_a_model_of_diffusers_goes_in_and_out(layout, tmp_path, monkeypatch):
    cls = pytest.importorskip("diffusers").DiTTransformer2DModel
    cls(num_attention_heads=2, attention_head_dim=64, num_layers=1, sample_size=8).save_pretrained(tmp_path / "in/dit")
    inputs = torch.randn(2, 4, 8, 8), torch.tensor([1, 2]), torch.tensor([3, 4])
    model = lowbit.load_pretrained(tmp_path / "in", "nf4", cls, subfolder="dit")
    assert_same(model.state_dict(), lowbit.quantize_(cls.from_pretrained(tmp_path / "in/dit"), "nf4").state_dict())
    model(*inputs).sample.square().mean().backward()
    lowbit.optim.AdamW8bit(model.parameters()).step()
    with pytest.warns(UserWarning, match="cannot hold") if layout != "plain" else torch.no_grad():  # its convolution
        lowbit.export_pretrained(model, tmp_path / "out", layout)
    # diffusers asks for a GPU, though bitsandbytes needs none.
    monkeypatch.setattr(
        "diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer.validate_environment", lambda *_, **__: None
    )
    for again in (
        cls.from_pretrained(tmp_path / "out", device_map="cpu", torch_dtype=torch.float32),
        lowbit.load_pretrained(tmp_path / "out", model_class=cls),
    ):
        assert relative_error(again(*inputs).sample, model(*inputs).sample) < 1e-5
