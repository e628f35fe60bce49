"""The forms that real releases have: each loads right, trains, and goes back as it came."""

import builtins
import json
import os
import shutil
import sys

import pytest
import release_folders as releases
import torch
import transformers
from helpers import ROOT, assert_same, relative_error
from pretrained_models import new_model
from release_folders import config_in, edit_config, edit_tensors, tensors_in

import lowbit

TOKENS = torch.arange(16)[None]
GOLDEN = ROOT / "test/golden/gptq"


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=TOKENS).logits.float()


def load(folder, **options):
    return lowbit.load_pretrained(folder, dtype=torch.float32, **options)


def golden(name):
    def write(folder):
        shutil.copytree(GOLDEN / name, folder)
        return torch.load(folder / "logits.pt")

    return write


def gptq_v2(folder):
    """GPTQModel converts between the versions by adding one to each nibble."""
    expected = golden("gptq-4")(folder)
    edit_tensors(folder, lambda x: x.update({key: x[key] + 0x11111111 for key in x if key.endswith("qzeros")}))
    edit_config(folder, lambda x: x["quantization_config"].update(checkpoint_format="gptq_v2"))
    return expected


def older_gptq(folder):
    expected = golden("gptq-4-symmetric")(folder)
    (folder / "quantize_config.json").write_text(json.dumps(config_in(folder)["quantization_config"]))
    edit_config(folder, lambda x: x.pop("quantization_config"))
    return expected


CASES = {each.name: golden(each.name) for each in sorted(GOLDEN.iterdir())}
CASES |= {"gptq-v2": gptq_v2, "older gptq": older_gptq, **releases.CASES}


@pytest.mark.parametrize("name", CASES)
def test_it_loads_right_trains_and_goes_back(name, tmp_path):
    expected, source = CASES[name](tmp_path / "in"), tmp_path / "in"
    model = load(source)
    assert relative_error(logits(model), expected) < 1e-5
    lowbit.export_pretrained(model, tmp_path / "untrained")
    assert (tmp_path / "untrained/model.safetensors").read_bytes() == (source / "model.safetensors").read_bytes()
    assert config_in(tmp_path / "untrained") == config_in(source)

    weights = [each for each in model.parameters() if isinstance(each, lowbit.QuantizedWeight)]
    optimizer = lowbit.optim.SGD8bit(weights, lr=2e-3)
    for weight in weights:
        weight.grad = torch.randn(weight.shape)
    optimizer.step()
    assert lowbit.export_pretrained(model, tmp_path / "out").largest_error == 0
    assert tensors_in(tmp_path / "out").keys() == tensors_in(source).keys()
    assert_same(logits(load(tmp_path / "out")), logits(model))
    assert relative_error(logits(model), expected) > 1e-4


@pytest.mark.parametrize("layout", ["gptq", "awq", "fbgemm_fp8"])
@pytest.mark.parametrize("has_options", [False, True])
def test_a_model_that_was_quantized_here_goes_into_these_layouts_exactly(layout, has_options, tmp_path):
    options = {"format": "int8", "zero_point": True, "block_size": 64} if has_options else {"format": "int4"}
    options = {"format": "fp8", "block_size": "row"} if layout == "fbgemm_fp8" else options
    model = lowbit.quantize_(new_model("mixtral" if has_options and layout != "fbgemm_fp8" else "llama"), **options)
    report = lowbit.export_pretrained(model, tmp_path, layout)
    assert (report.largest_error, report.unpacked) == (0, [])
    assert_same(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize("model_class", ["Qwen3_5ForCausalLM", "AutoModelForCausalLM"])
def test_the_text_model_of_a_multimodal_folder(model_class, tmp_path):
    expected = releases.multimodal(tmp_path / "in")
    model = load(tmp_path / "in", model_class=getattr(transformers, model_class))
    assert type(model).__name__ == "Qwen3_5ForCausalLM"
    assert relative_error(logits(model), expected) < 1e-5


def test_each_layer_is_read_by_the_group_that_targets_it(tmp_path):
    model = lowbit.quantize_(new_model(), "int4", lambda _, name: "self_attn." in name)
    lowbit.quantize_(model, "int4", lambda _, name: "mlp." in name, zero_point=True)
    lowbit.export_pretrained(model, tmp_path, "compressed-tensors")
    assert_same(logits(load(tmp_path)), logits(model))


def first(state, ending):
    return next(key for key in state if key.endswith(ending))


REFUSED = {
    "reordered groups": ("gptq-4", lambda x: x[first(x, "g_idx")][:1].fill_(1), None),
    "3-bit": ("gptq-4", None, lambda x: x.update(bits=3)),
    "marlin": ("gptq-4", None, lambda x: x.update(checkpoint_format="marlin")),
    "gemv": ("awq-4", None, lambda x: x.update(version="gemv")),
    "'rotation'": ("awq-4", None, lambda x: x.update(rotation="hadamard")),
    "negative scales": ("gptq-4-symmetric", lambda x: x[first(x, "scales")].neg_(), None),
    "_proj.bias": ("gptq-4", lambda x: x[first(x, "bias")].fill_(1), None),
    "act.scales": ("awq-4", lambda x: x.update({"model.layers.0.mlp.act.scales": torch.ones(128)}), None),
    "weight_zero_point": ("older key", lambda x: x[first(x, "zero_point")].fill_(1), None),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_sound_file_that_is_not_supported_is_refused_by_name_and_not_called_damaged(message, tmp_path):
    (name, tensors, settings), folder = REFUSED[message], tmp_path / "in"
    CASES[name](folder)
    edit_tensors(folder, tensors) if tensors else edit_config(folder, lambda x: settings(x["quantization_config"]))
    with pytest.raises(NotImplementedError, match=message) as raised:
        load(folder)
    assert "damaged" not in str(raised.value)


def with_own_code(folder):
    """As Kimi K2's folder: old keys, a type that transformers lacks, code that must not run, and a draft head."""
    new_model(dtype=torch.bfloat16).save_pretrained(folder)
    (folder / "modeling_own.py").write_text("from .helper import x\nraise SystemExit")
    (folder / "helper.py").write_text("raise SystemExit")
    own = {"rope_theta": 5e5, "torch_dtype": "bfloat16", "auto_map": {"AutoConfig": "modeling_own.Config"}}
    edit_config(folder, lambda x: (x.pop("rope_parameters"), x.pop("dtype"), x.update(own)))
    edit_tensors(folder, lambda x: x.update({"mtp.proj.weight": torch.ones(8, 128)}))


@pytest.mark.parametrize("layout", ["plain", "compressed-tensors", "gptq"])
def test_an_export_keeps_the_sources_keys_code_and_unused_tensors(layout, tmp_path):
    with_own_code(tmp_path / "in")
    model = lowbit.load_pretrained(tmp_path / "in", "int4")
    model.config.max_position_embeddings = 77
    lowbit.export_pretrained(model, out := tmp_path / "out", layout)
    config = config_in(out)
    assert ("mtp" in json.dumps(config.pop("quantization_config", None))) == (layout != "plain")
    assert config == config_in(tmp_path / "in") | {"max_position_embeddings": 77}
    assert {path.name for path in out.glob("*.py")} == {"modeling_own.py", "helper.py"}
    assert tensors_in(out)["mtp.proj.weight"].all()


def test_nothing_asks_on_standard_input(tmp_path, monkeypatch):
    with_own_code(tmp_path / "in")
    lowbit.export_pretrained(lowbit.load_pretrained(tmp_path / "in", "int4"), out := tmp_path / "out", "gptq")
    edit_config(out, lambda x: x.update(model_type="own"))
    monkeypatch.setattr(builtins, "input", lambda *_: pytest.fail("It has asked."))
    assert type(load(out)) is transformers.LlamaForCausalLM
    assert "int4" in lowbit.plan(out, sequence_length=8).description
    with pytest.raises(ValueError, match="trust_remote_code"):
        load(out, model_class=transformers.AutoModelForCausalLM)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_an_fp32_models_export_runs_after_a_plain_from_pretrained(format, tmp_path):
    model = lowbit.quantize_(new_model(), format)
    lowbit.export_pretrained(model, tmp_path, "compressed-tensors")
    assert relative_error(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model)) < 0.02


def test_a_scale_that_cannot_be_shared_exactly_is_shared_and_reported(tmp_path):
    model = new_model()
    attention = model.model.layers[0].self_attn
    attention.q_proj.weight.data *= 8
    attention.v_proj.weight.data[0] *= 3e-4
    with pytest.warns(UserWarning, match="rounded once.*v_proj"):
        lowbit.export_pretrained(lowbit.quantize_(model, "nvfp4"), tmp_path, "compressed-tensors")
    assert (
        len(
            {
                x.item()
                for key, x in tensors_in(tmp_path).items()
                if "global" in key and "attn.o" not in key and "attn" in key
            }
        )
        == 1
    )


def test_layers_that_servers_fuse_in_mla_share_their_scale_or_stay_plain(tmp_path):
    sizes = {"vocab_size": 16, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.DeepseekV3Config(**sizes, num_attention_heads=2, num_key_value_heads=2, q_lora_rank=64)
    model = transformers.DeepseekV3ForCausalLM(config)
    model.model.layers[0].self_attn.q_a_proj.weight.data *= 4
    lowbit.export_pretrained(lowbit.quantize_(model, "nvfp4"), tmp_path, "modelopt")
    pair = [f"model.layers.0.self_attn.{name}.weight" for name in ("q_a_proj", "kv_a_proj_with_mqa")]
    assert len({tensors_in(tmp_path)[f"{name}_scale_2"].item() for name in pair}) == 1
    lowbit.quantize_(model, "int4", lambda _, name: name.endswith("q_a_proj"))
    with pytest.warns(UserWarning, match="servers fuse it"):
        assert lowbit.export_pretrained(model, tmp_path, "compressed-tensors").unpacked == pair


@pytest.mark.parametrize(
    ("format", "block_size", "servers"),
    [("int4", None, "vLLM SGLang"), ("int8", "tensor", ""), ("fp8", (128, 128), "vLLM"), ("mxfp8", None, "vLLM")],
)
def test_the_report_names_only_servers_that_have_the_scheme(format, block_size, servers, tmp_path):
    model = lowbit.quantize_(new_model(), format, block_size=block_size)
    readers = lowbit.export_pretrained(model, tmp_path, "compressed-tensors").readers
    assert [name for name in ("vLLM", "SGLang") if name in readers] == servers.split()


def test_an_export_that_transformers_misreads_warns_and_a_refusal_says_why(tmp_path):
    with pytest.warns(UserWarning, match="transformers misreads experts"):
        lowbit.export_pretrained(lowbit.quantize_(new_model("mixtral"), "nvfp4"), tmp_path, "compressed-tensors")
    with pytest.raises(ValueError, match="do not take the weights of a Conv1D"):
        lowbit.export_pretrained(lowbit.quantize_(new_model("gpt2"), "int4"), tmp_path, "compressed-tensors")


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_an_export_that_is_killed_at_any_point_leaves_the_old_model_or_the_new_one(tmp_path):
    def content(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    def is_killed(folder, changes):
        def count(event, arguments):
            nonlocal changes
            if event in ("os.rename", "os.remove") and (changes := changes - 1) < 0:
                os._exit(1)

        if not (child := os.fork()):
            sys.addaudithook(count)
            with lowbit.checkpoint.drafts.drafting(
                folder, lambda path: path.suffix in (".json", ".safetensors")
            ) as draft:
                shutil.copytree(tmp_path / "new", draft, dirs_exist_ok=True)
            os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    new_model().save_pretrained(tmp_path / "old", max_shard_size="300KB")
    lowbit.export_pretrained(lowbit.quantize_(new_model(seed=1), "int4"), tmp_path / "new", "gptq")
    old, new, seen = content(tmp_path / "old"), content(tmp_path / "new"), []
    while is_killed(folder := shutil.copytree(tmp_path / "old", tmp_path / str(len(seen))), len(seen)):
        seen.append([old, new].index(content(folder)))
        with lowbit.checkpoint.drafts.drafting(folder):  # the next writer tidies up
            pass
        assert content(folder) == [old, new][seen[-1]]
        assert not [path for path in folder.iterdir() if path.is_symlink() or path.is_dir()]
    assert seen == sorted(seen)
    assert set(seen) == {0, 1}
