"""Folders for other libraries, opened by those libraries in a process without lowbit."""

import copy
import warnings

import peft
import pytest
import torch
from helpers import relative_error, run_python, train
from pretrained_models import TOKENS, logits, new_model, size_of

import lowbit

pytest.importorskip("bitsandbytes")
pytest.importorskip("compressed_tensors")

NF4, OTHERS = "bitsandbytes", "compressed-tensors"

# The model, its format and block size, the layout, and the largest error of a weight: none, or that of one rounding.
CASES = [
    ("llama", "nf4", None, NF4, 0),
    ("tied", "nf4", 128, NF4, 0),
    ("neox", "nf4", None, NF4, 0),
    ("llama", "int8", None, OTHERS, 0),
    ("neox", "int8", 32, OTHERS, 0),
    ("mixtral", "int8", None, OTHERS, 0),
    ("llama", "fp8", 256, OTHERS, 0),
    ("tied", "fp8", None, OTHERS, 0.03),
    ("mixtral", "fp8", None, OTHERS, 0.03),
    ("llama", "int12", None, OTHERS, 0.007),
    ("ragged", "int8", None, OTHERS, 0.008),
    ("ragged", "nf4", None, NF4, 0.1),
    ("gpt2", "nf4", None, NF4, 0.1),
    ("mixtral", "nf4", None, NF4, 0),
]
ADAPTED = ("llama and LoRA", "nf4", None, NF4, 0)
OPEN = """
    import pathlib, sys, torch, transformers
    sys.modules["lowbit"] = None
    root = pathlib.Path(sys.argv[1])
    tokens = torch.load(root / "tokens.pt", weights_only=True)
    for folder in filter(pathlib.Path.is_dir, root.iterdir()):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), (folder, info)
        torch.save(model(tokens).logits.detach(), folder / "logits.pt")
"""


def with_lora(model, **options):
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], modules_to_save=["mlp"], **options)
    adapted = peft.get_peft_model(model, config)
    for param in adapted.parameters():
        if param.requires_grad and not isinstance(param, lowbit.QuantizedWeight):
            param.data.normal_(0, 0.05)
    return adapted


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """For each case: the source's logits, the export's, its report, its warnings and its size over FP32's."""
    root, found = tmp_path_factory.mktemp("exports"), {}
    lowbit.notices.forget_warnings()
    models = {
        case: lowbit.quantize_(new_model(case[0]), case[1], lowbit.filters.matrices, block_size=case[2])
        for case in CASES
    }
    with pytest.warns(UserWarning, match="again"):  # OLoRA changes the base
        models[ADAPTED] = with_lora(lowbit.quantize_(new_model(), "nf4"), init_lora_weights="olora")
    for index, (case, model) in enumerate(models.items()):
        lowbit.notices.forget_warnings()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            report = lowbit.export_pretrained(model, root / str(index), case[3])
        said = [str(each.message) for each in caught if "lowbit cannot" in str(each.message)]
        found[case] = [logits(model), report, said, size_of(root / str(index)) / (4 * model.num_parameters())]
    torch.save(TOKENS, root / "tokens.pt")
    run_python(OPEN, root)
    return {case: [torch.load(root / f"{i}/logits.pt"), *rest] for i, (case, rest) in enumerate(found.items())}


@pytest.mark.xdist_group("exports")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_export_is_exact_or_says_by_how_much_it_is_not(case, exports):
    (opened, expected, report, said, size), bound = exports[case], case[4]
    if case == ("mixtral", "nf4", None, NF4, 0):
        assert "cannot hold 2 in low bit" in said[0]
    else:
        assert size < 0.4
        assert len(said) == (bound > 0)
    if bound:
        assert bound / 4 < report.largest_error < bound
        assert f"{report.largest_error:.2%}" in said[0]
        assert 0 < relative_error(opened, expected) < 3 * report.largest_error
    else:
        assert report.largest_error == 0
        torch.testing.assert_close(opened, expected)


@pytest.mark.xdist_group("exports")
def test_an_adapter_is_exported_beside_its_base(exports):
    opened, expected, *_ = exports[ADAPTED]
    torch.testing.assert_close(opened, expected)


def test_masters_are_what_is_rounded(tmp_path):
    from safetensors.torch import load_file

    model = lowbit.quantize_(new_model(), "fp8", preserve_init=True)
    optimizer = train(lowbit.optim.AdamW8bit(model.parameters(), master_weight_bits=32), 3)
    name = "model.layers.0.mlp.down_proj.weight"
    master, errors = lowbit.full_precision_state_dict(model, optimizer)[name], []
    for given in (optimizer, None):
        lowbit.notices.forget_warnings()
        with pytest.warns(UserWarning, match="rounded once"):
            report = lowbit.export_pretrained(model, tmp_path, OTHERS, given)
        file = load_file(tmp_path / "model.safetensors")
        errors.append(relative_error(file[name].float() * file[f"{name}_scale"], master))
        assert given is None or errors[0] == pytest.approx(report.errors[name], rel=1e-4)
    assert errors[0] < 0.9 * errors[1]


def test_what_cannot_be_exported_is_refused_before_anything_is_written(tmp_path):
    model = lowbit.quantize_(new_model(), "nf4")
    merged = with_lora(copy.deepcopy(model))
    with pytest.warns(UserWarning, match="again"):
        merged.merge_adapter()
    for source, layout, message in [
        (model, "gguf", "Choose one of"),
        (new_model(), NF4, "Quantize it first"),
        (lowbit.quantize_(new_model("gpt2"), "int8"), OTHERS, "the other layout"),
        (model.lm_head, NF4, "no transformers model"),
        (copy.deepcopy(model).to("meta"), NF4, "has no values"),
        (merged, NF4, "applied twice"),
        (with_lora(copy.deepcopy(model), use_dora=True), NF4, "plain LoRA"),
        (with_lora(copy.deepcopy(model), trainable_token_indices=[1]), NF4, "plain LoRA"),
        (merged, OTHERS, "Merge it with"),
        (merged.get_base_model(), NF4, "differs from its config"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            lowbit.export_pretrained(source, tmp_path / "out", layout)
    assert not (tmp_path / "out").exists()


def test_an_exported_adapter_names_its_own_base_and_is_never_left_for_another_model(tmp_path):
    model = lowbit.quantize_(new_model(), "nf4")
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    lowbit.export_pretrained(adapted, tmp_path, NF4)
    assert peft.LoraConfig.from_pretrained(tmp_path).base_model_name_or_path == str(tmp_path)
    with pytest.raises(ValueError, match="holds an adapter"):
        lowbit.export_pretrained(model, tmp_path, NF4)
