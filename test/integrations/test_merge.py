"""`merge_adapter`, against the outputs of the model with its adapter."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
from helpers import ROOT, assert_same, relative_error, train
from pretrained_models import TOKENS, logits, new_model

import lowbit

peft = pytest.importorskip("peft")


def adapted(format, **options):
    model = lowbit.quantize_(new_model(), format, **options)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["norm"]))


@pytest.mark.parametrize(
    ("format", "options"),
    [("nf4", {}), ("mxfp4", {}), ("nvfp4", {}), ("int4", {"zero_point": True}), ("fp8", {"block_size": (128, 128)})],
)
def test_it_keeps_an_update_that_rounding_would_lose(format, options, tmp_path):
    model = adapted(format, **options)
    base, optimizer = logits(model), torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-3)
    for _ in range(10):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    wanted, twin = logits(model) - base, copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        noisy = relative_error(logits(twin.merge_and_unload()) - base, wanted)
    merged = lowbit.merge_adapter(model.train(), [{"input_ids": rows} for rows in TOKENS.split(8)])
    assert merged.training
    assert relative_error(logits(merged) - base, wanted) < 0.5 * noisy
    assert lowbit.memory_report(merged).bytes == lowbit.memory_report(twin.get_base_model()).bytes
    report = lowbit.export_pretrained(merged, tmp_path, "bitsandbytes" if format == "nf4" else "compressed-tensors")
    assert report.largest_error == 0


def test_an_adapter_that_has_learned_nothing_changes_nothing():
    model = adapted("nf4")
    expected = logits(model)
    assert_same(logits(lowbit.merge_adapter(model, TOKENS)), expected)


def with_random_adapter(format, order="quantize first", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules="all-linear", **{"init_lora_weights": False} | options)
    if order == "quantize first":
        return peft.get_peft_model(lowbit.quantize_(new_model(), format), config)
    return lowbit.quantize_(peft.get_peft_model(new_model(), config), format)


@pytest.mark.filterwarnings("ignore:lowbit rounds quantized weights again")
@pytest.mark.parametrize("order", ["quantize first", "adapt first"])
@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.parametrize("format", ["nf4", "int4", "fp8"])
def test_pefts_merge_keeps_the_base_small_and_unmerging_restores_it(format, is_safe, order):
    model = with_random_adapter(format, order)
    before, sizes, expected = copy.deepcopy(model.state_dict()), lowbit.memory_report(model).bytes, logits(model)
    with model.disable_adapter():
        base = logits(model)
    for _ in range(2):  # as GRPO does for vLLM, after each step
        model.merge_adapter(safe_merge=is_safe)
        assert lowbit.memory_report(model).bytes == sizes
        assert relative_error(logits(model) - base, expected - base) < 0.5
        model.unmerge_adapter()
        assert_same(model.state_dict(), before)


@pytest.mark.filterwarnings("ignore:lowbit rounds quantized weights again")
def test_unmerging_keeps_what_was_written_to_the_merged_weight():
    model = with_random_adapter("int12")
    layer = model.base_model.model.model.layers[0].mlp.up_proj
    model.merge_adapter()
    written = torch.randn(layer.base_layer.weight.shape)
    layer.base_layer.load_state_dict({"weight": written})
    model.unmerge_adapter()
    assert relative_error(layer.base_layer.weight + layer.get_delta_weight("default"), written) < 2e-3


@pytest.mark.filterwarnings("ignore:lowbit rounds quantized weights again")
@pytest.mark.parametrize("format", ["nf4", "int4", "q4_k"])
@pytest.mark.parametrize("master", ["original", "on the levels"])
def test_a_small_adapter_reaches_the_layers_of_a_base_that_has_masters(format, master):
    base = lowbit.quantize_(torch.nn.Sequential(torch.nn.Linear(512, 512)), format, preserve_init=master == "original")
    weight = base[0].weight
    weight.data[0, 0] = 0.001
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))
    base[0].lora_B["default"].weight.data.normal_(std=0.003)
    update, served, exact = base[0].get_delta_weight("default").detach(), weight.dequantize(), weight + 0
    model.merge_adapter()
    assert ((weight.dequantize() - served) * update).sum() / update.square().sum() == pytest.approx(1, abs=0.2)
    assert_same(weight + 0, exact + update)
    twin = copy.deepcopy(weight).requires_grad_()
    train(lowbit.optim.AdamW8bit([twin], lr=0, master_weight_bits=32), 1)
    assert_same(twin.detach() + 0, exact + update)
    model.unmerge_adapter()
    assert_same([weight.dequantize(), weight + 0], [served, exact])


def test_a_conversion_leaves_trained_dora_magnitudes_as_they_are():
    model = with_random_adapter("nf4", use_dora=True, init_lora_weights=True)
    train(torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4), 2).zero_grad()
    expected = logits(model)
    assert_same(logits(lowbit.dequantize_(model)), expected)


def served_weights(model):
    return [each.dequantize(torch.float32) for each in model.parameters() if isinstance(each, lowbit.QuantizedWeight)]


@pytest.mark.filterwarnings("ignore:lowbit rounds quantized weights again", "ignore:.*tie")
@pytest.mark.parametrize("case", ["tied", "masters", "cast", "copied"])
def test_unmerging_is_exact_in_unusual_cases(case):
    model = new_model(dtype=torch.bfloat16)
    model.lm_head.weight = model.model.embed_tokens.weight
    is_chosen = lambda module, _: isinstance(module, torch.nn.Linear | torch.nn.Embedding)  # noqa: E731
    lowbit.quantize_(model, "nf4", is_chosen, preserve_init=case == "masters")
    targets = ["embed_tokens", "lm_head"] if case == "tied" else ["up_proj"]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
    before = served_weights(model)
    model.merge_adapter()
    model = model.double() if case == "cast" else copy.deepcopy(model) if case == "copied" else model
    model.unmerge_adapter()
    assert_same(served_weights(model), before)


@pytest.mark.filterwarnings("ignore:lowbit rounds quantized weights again")
def test_a_model_that_was_pickled_merged_unmerges_in_another_process(tmp_path):
    before = served_weights(model := with_random_adapter("nf4"))
    model.merge_adapter()
    torch.save(model, path := tmp_path / "model.pt")
    code = "import sys, torch; _, x = sys.argv; m = torch.load(x, weights_only=False)\n"
    code += "m.unmerge_adapter(); torch.save(m, x)"
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=ROOT)
    assert_same(served_weights(torch.load(path, weights_only=False)), before)


def test_pissa_takes_its_share_out_of_a_base_that_stays_small():
    with pytest.warns(UserWarning, match="rounds quantized weights again"):
        model = with_random_adapter("int12", init_lora_weights="pissa")
    assert lowbit.memory_report(model).bytes == lowbit.memory_report(with_random_adapter("int12")).bytes
    torch.manual_seed(0)
    assert relative_error(logits(model), logits(new_model())) < 0.01


def test_bad_arguments_are_refused_before_anything_changes():
    model = adapted("nf4")
    with pytest.raises(TypeError, match="no adapter"):
        lowbit.merge_adapter(new_model(), TOKENS)
    with pytest.raises(ValueError, match="needs some batches"):
        lowbit.merge_adapter(model, iter([]))
    with pytest.raises(IndexError):
        lowbit.merge_adapter(model, [TOKENS, TOKENS + 1000])
    assert sum(hasattr(each, "lora_A") for each in model.modules()) == 7
