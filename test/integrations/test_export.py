"""Folders for other libraries, opened by those libraries in a process without lowbit."""

import copy
import json
import warnings

import peft
import pytest
import safetensors.torch
import torch
import transformers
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
    ("mixtral", "fp8", None, OTHERS, 0.007),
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
    import bitsandbytes
    bitsandbytes.nn.modules.has_avx512bf16 = bool  # its path for such CPUs rounds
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
        (model, "exl2", "Choose one of"),
        (model, "gguf", "loaded from a GGUF file"),
        (new_model(), NF4, "Quantize it first"),
        (lowbit.quantize_(new_model("gpt2"), "int8"), OTHERS, "another layout"),
        (model.lm_head, NF4, "no transformers model"),
        (copy.deepcopy(model).to("meta"), NF4, "has no values"),
        (merged, NF4, "applied twice"),
        (with_lora(copy.deepcopy(model), use_dora=True), NF4, "plain LoRA"),
        (with_lora(copy.deepcopy(model), trainable_token_indices=[1]), NF4, "plain LoRA"),
        (with_lora(copy.deepcopy(model)), OTHERS, "Merge it with"),
        (merged.get_base_model(), NF4, "differs from its config"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            lowbit.export_pretrained(source, tmp_path / "out", layout)
    assert not (tmp_path / "out").exists()


def test_an_exported_adapter_names_its_own_base_and_is_never_left_for_another_model(tmp_path):
    model = lowbit.quantize_(new_model(), "nf4")
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"]))
    lowbit.export_pretrained(adapted, tmp_path, NF4)
    assert peft.LoraConfig.from_pretrained(tmp_path).base_model_name_or_path == str(tmp_path / "base")
    assert not (tmp_path / "config.json").exists()  # a server that knows no adapters would serve the base alone
    with pytest.raises(ValueError, match="holds an adapter"):
        lowbit.export_pretrained(model, tmp_path, NF4)


SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2}
T5 = {"vocab_size": 64, "d_model": 128, "d_ff": 128, "num_layers": 1, "num_heads": 2}
READ_THEIR_WEIGHTS = {
    "mamba": SIZES,
    "t5": T5,
    "switch_transformers": T5 | {"num_layers": 2, "num_decoder_layers": 2, "num_experts": 2},
    "modernbert": SIZES | HEADS | {"pad_token_id": 0},
    "wavlm": SIZES | HEADS | {"conv_dim": (16,) * 7},
    "wav2vec2": SIZES | HEADS | {"conv_dim": (16,) * 7},
}
REFUSED = {("t5", OTHERS), ("switch_transformers", OTHERS), ("modernbert", OTHERS)}


@pytest.mark.filterwarnings("ignore:lowbit cannot give")
@pytest.mark.parametrize("kind", READ_THEIR_WEIGHTS)
@pytest.mark.parametrize(("format", "layout"), [("nf4", NF4), ("int8", OTHERS)])
@torch.no_grad()
def test_a_model_that_reads_its_layers_weights_loads_right_or_is_refused(kind, format, layout, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **READ_THEIR_WEIGHTS[kind])
    model = lowbit.quantize_(transformers.AutoModel.from_config(config).eval(), format)
    if (kind, layout) in REFUSED:
        with pytest.raises(ValueError, match=r"no quantized layer that .* could hold\. '.*': \w"):
            lowbit.export_pretrained(model, tmp_path, layout)
        assert not list(tmp_path.iterdir())
        return
    report = lowbit.export_pretrained(model, tmp_path, layout)
    inputs = [torch.randn(1, 2000)] if "wav" in kind else [TOKENS]
    options = {"decoder_input_ids": TOKENS} if config.is_encoder_decoder else {}
    opened = type(model).from_pretrained(tmp_path, device_map="cpu")
    assert len(report.unpacked) < len(report.errors)
    assert relative_error(opened(*inputs, **options)[0], model(*inputs, **options)[0]) < 0.01


@pytest.mark.filterwarnings("ignore:lowbit cannot give")
@pytest.mark.parametrize(("layout", "key"), [(NF4, "llm_int8_skip_modules"), (OTHERS, "ignore")])
def test_the_config_lists_every_plain_matrix_and_joined_layers_stay_together(layout, key, tmp_path):
    def all_but_k(module, name):
        return lowbit.filters.matrices(module, name) and "k_proj" not in name

    lowbit.export_pretrained(lowbit.quantize_(new_model("mixtral"), "int8", all_but_k), tmp_path, layout)
    listed = json.loads((tmp_path / "config.json").read_text())["quantization_config"][key]
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    plain = {name[:-7] for name, x in tensors.items() if name.endswith(".weight") and x.dim() == 2 and x.itemsize == 4}
    assert plain - set(listed) == {"model.embed_tokens"}
    assert {name.rpartition(".")[2] for name in plain if "attn" in name} == {"q_proj", "k_proj", "v_proj"}


@pytest.mark.parametrize("fails", [True, False])
def test_an_export_replaces_an_earlier_model_whole_or_not_at_all(fails, tmp_path, monkeypatch):
    def contents():
        return {str(path.relative_to(tmp_path)): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def save_half(self, path, **_):
        (path / "config.json").write_text("{")
        raise OSError("No space left on device")

    new_model().save_pretrained(tmp_path, max_shard_size="200KB")
    (tmp_path / "notes.txt").write_text("mine")
    before, model = contents(), lowbit.quantize_(new_model(), "nf4")
    if fails:
        monkeypatch.setattr(type(model), "save_pretrained", save_half)
        with pytest.raises(OSError, match="No space"):
            lowbit.export_pretrained(model, tmp_path, NF4)
        assert contents() == before
    else:
        lowbit.export_pretrained(model, tmp_path, NF4)
        assert contents().keys() == {"config.json", "generation_config.json", "model.safetensors", "notes.txt"}
