"""`from_pretrained` with a `LowbitConfig`, and the packed folders that such a model saves."""

import copy
import weakref

import peft
import pytest
import torch
import transformers
from helpers import WEIGHT_FORMATS, assert_same, run_python
from pretrained_models import CONFIGS, TOKENS, load, logits, loss_of, new_model, published, size_of, trainer_for
from safetensors import torch as safetensors

import lowbit
from lowbit.integrations.transformers import LowbitCallback, LowbitConfig
from lowbit.optim import AdamW8bit
from lowbit.tensor import access


def quantized_names(model):
    return {name for name, param in model.named_parameters() if isinstance(param, lowbit.QuantizedWeight)}


CASES = [*((kind, "nf4") for kind in CONFIGS), *(("mixtral", format) for format in WEIGHT_FORMATS if format != "nf4")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "format"), CASES)
def test_loading_gives_what_converting_does_and_a_save_comes_back_bit_for_bit(kind, format, dtype, tmp_path):
    source = published(tmp_path, kind)
    model = load(source, LowbitConfig(format), dtype=dtype)
    expected = lowbit.quantize_(load(source, dtype=dtype), format, lowbit.filters.matrices)
    assert_same(model.state_dict(), expected.state_dict())
    assert all(param.requires_grad and param.dtype == dtype for param in model.parameters())

    copy.deepcopy(model).save_pretrained(tmp_path / "packed", max_shard_size="100KB" if kind == "tied" else "1GB")
    again = load(tmp_path / "packed")
    assert_same(again.state_dict(), model.state_dict())
    assert_same(logits(again), logits(expected))
    assert size_of(tmp_path / "packed") < lowbit.memory_report(model).bytes["weights"] + 5000
    again.save_pretrained(tmp_path / "twice")
    assert_same(load(tmp_path / "twice").state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_each_full_tensor_is_freed_before_the_next_is_quantized(kind, tmp_path, monkeypatch):
    seen, new_weight = [], access.new_weight

    def watching(values, *options):
        assert [each for each in seen if each() is not None] == []
        seen.append(weakref.ref(values))
        return new_weight(values, *options)

    monkeypatch.setattr(access, "new_weight", watching)
    model = load(published(tmp_path, kind), LowbitConfig("nf4"), dtype=torch.bfloat16)
    assert len(seen) == len(quantized_names(model)) > 5


def test_without_lowbit_a_packed_folder_or_file_fails_to_load(tmp_path):
    for kind in ("llama", "mixtral"):
        load(published(tmp_path, kind), LowbitConfig("nf4")).save_pretrained(tmp_path / kind)
    model = lowbit.quantize_(new_model(), "nf4")
    model.config.save_pretrained(tmp_path / "file")
    lowbit.save_safetensors(model.state_dict(), tmp_path / "file/model.safetensors")
    code = """
        import sys, pytest, transformers
        sys.modules["lowbit"] = None
        for folder in sys.argv[1:]:
            with pytest.raises(RuntimeError, match="mismatch|conversion"):
                transformers.AutoModelForCausalLM.from_pretrained(folder)
    """
    run_python(code, *(tmp_path / name for name in ("llama", "mixtral", "file")))


def test_modules_can_be_left_out_and_a_new_head_stays_plain(tmp_path):
    source = published(tmp_path)
    names = quantized_names(load(source, LowbitConfig("int8", ["lm_head", "self_attn", "layers.0.mlp.up_proj"])))
    assert names == {f"model.layers.0.mlp.{name}_proj.weight" for name in ("gate", "down")}
    with pytest.warns(UserWarning, match="no module 'proj'"):
        assert len(quantized_names(load(source, LowbitConfig("int8", ["proj"])))) == 7
    assert "lm_head.weight" in quantized_names(load(source, LowbitConfig("int12")))
    with pytest.raises(ValueError, match="No weight was chosen"):
        load(source, LowbitConfig("int8", ["model", "lm_head"]))

    classifier = transformers.LlamaForSequenceClassification
    model = classifier.from_pretrained(source, quantization_config=LowbitConfig("nf4"))
    assert type(model.score.weight) is torch.nn.Parameter
    model.save_pretrained(tmp_path / "packed")
    assert_same(classifier.from_pretrained(tmp_path / "packed").state_dict(), model.state_dict())
    assert_same(transformers.AutoModel.from_pretrained(tmp_path / "packed").state_dict(), model.model.state_dict())


def test_bad_options_shapes_and_bytes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="Choose one of"):
        LowbitConfig("nf3")
    with pytest.raises(TypeError, match="Pass a list"):
        LowbitConfig("nf4", "lm_head")
    source = published(tmp_path)
    load(source, LowbitConfig("nf4")).save_pretrained(tmp_path / "packed")
    for folder, config in ((source, LowbitConfig("nf4")), (tmp_path / "packed", None)):
        with pytest.raises(RuntimeError, match="mismatched.sizes"):
            load(folder, config, intermediate_size=512)

    state = safetensors.load_file(tmp_path / "packed/model.safetensors")
    name = "model.layers.0.mlp.up_proj.weight"
    model, whole = load(tmp_path / "packed"), state[name]
    future = whole.clone().index_fill_(0, torch.tensor(6), 99)
    for damaged, message in ((whole[:-1], "damaged"), (whole[:20], "damaged"), (future, "Upgrade lowbit")):
        with pytest.raises(ValueError, match=message):
            model.load_state_dict(state | {name: damaged})


def test_a_device_map_plans_with_the_quantized_size_and_may_use_the_disk(tmp_path):
    source = published(tmp_path, num_hidden_layers=4)
    whole = load(source, LowbitConfig("int12"))
    room = {"cpu": size_of(source) * 2 // 3}
    assert_same(
        load(source, LowbitConfig("int12"), device_map="auto", max_memory=room).state_dict(), whole.state_dict()
    )

    whole.save_pretrained(tmp_path / "packed")
    places = {"model": "cpu", "lm_head": "disk"}
    with pytest.warns(UserWarning, match="on the disk in full precision"):
        model = load(tmp_path / "packed", device_map=places, offload_folder=tmp_path / "offload")
    assert quantized_names(model) == quantized_names(whole) - {"lm_head.weight"}
    assert_same(logits(model), logits(whole))
    with pytest.warns(UserWarning, match="on the disk"):  # noqa: PT031
        lowbit.notices.forget_warnings()
        model = load(source, LowbitConfig("int12"), device_map=places, offload_folder=tmp_path / "offload")
    assert_same(logits(model), logits(load(source, LowbitConfig("int12", ["lm_head"]))))


@pytest.mark.parametrize(
    ("kind", "config", "optimizer"),
    [
        ("mixtral", LowbitConfig("int12"), (AdamW8bit, {"lr": 3e-3})),
        ("tied", LowbitConfig("int8"), None),
        ("neox", LowbitConfig("nf4", preserve_init=True), (AdamW8bit, {"lr": 3e-3, "master_weight_bits": 32})),
    ],
)
def test_the_trainer_fine_tunes_it_all_and_resumes_exactly_from_a_small_checkpoint(kind, config, optimizer, tmp_path):
    source = published(tmp_path, kind)
    model, resumed = load(source, config), load(source, config)
    before = loss_of(model)
    for each, folder, checkpoint in ((model, "a", None), (resumed, "b", tmp_path / "a/checkpoint-3")):
        trainer = trainer_for(each, tmp_path / folder, optimizer)
        trainer.add_callback(LowbitCallback())
        trainer.train(resume_from_checkpoint=checkpoint)
    assert loss_of(model) < before - 0.3
    assert_same(resumed.state_dict(), model.state_dict())
    assert size_of(tmp_path / "a/checkpoint-3") < 0.5 * size_of(source)  # 1.56 bytes of 4, and the plain tables


@pytest.mark.parametrize("optimizer", [(AdamW8bit, {"lr": 1e-4}), (AdamW8bit, {"lr": 1e-4, "master_weight_bits": 32})])
def test_after_quantize_the_trainers_saves_are_exact_and_an_export_is_served(optimizer, tmp_path):
    source = published(tmp_path)
    model, resumed = (lowbit.quantize_(load(source), "nf4", preserve_init=True) for _ in range(2))
    for each, folder, checkpoint in ((model, "a", None), (resumed, "b", tmp_path / "a/checkpoint-3")):
        trainer = trainer_for(each, tmp_path / folder, optimizer)
        trainer.train(resume_from_checkpoint=checkpoint)
    assert_same(*map(lowbit.full_precision_state_dict, (resumed, model)))
    trainer.save_model(tmp_path / "final")
    assert_same(load(tmp_path / "final").state_dict(), lowbit.full_precision_state_dict(model))
    lowbit.export_pretrained(model, tmp_path / "served", "plain")
    assert_same(load(tmp_path / "served").state_dict(), lowbit.dequantize_state_dict(model.state_dict()))

    trainer.state.best_model_checkpoint = str(tmp_path / "a/checkpoint-3")
    trainer._load_best_model()
    best = safetensors.load_file(tmp_path / "a/checkpoint-3/model.safetensors")
    assert_same(lowbit.full_precision_state_dict(resumed), best)


def test_a_checkpoint_whose_head_is_packed_loads_into_a_plain_head(tmp_path):
    source = published(tmp_path)
    earlier = lowbit.quantize_(load(source, LowbitConfig("nf4")), "nf4", lambda _, name: name == "lm_head")
    earlier.save_pretrained(tmp_path / "packed")
    model = load(source, LowbitConfig("nf4"))
    model.load_state_dict(safetensors.load_file(tmp_path / "packed/model.safetensors"))
    assert "lm_head.weight" in quantized_names(load(tmp_path / "packed")) - quantized_names(model)
    assert_same(logits(model), logits(earlier))


@pytest.mark.parametrize("is_quantized_first", [True, False])
def test_what_peft_trains_is_plain(is_quantized_first, tmp_path):
    model = load(published(tmp_path), LowbitConfig("int12") if is_quantized_first else None)
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head", "down_proj"])
    model = peft.get_peft_model(model, config)
    model = model if is_quantized_first else lowbit.quantize_(model, "int12")
    assert {type(param) for param in model.parameters() if param.requires_grad} == {torch.nn.Parameter}
    assert len(quantized_names(model)) == (8 if is_quantized_first else 6)  # the originals must equal their copies
    with model.disable_adapter():
        expected = logits(model)
    assert_same(logits(model), expected)


def test_a_state_dict_that_is_passed_is_what_is_saved(tmp_path):
    source = published(tmp_path)
    model = load(source, LowbitConfig("nf4", preserve_init=True))
    model.save_pretrained(tmp_path / "exact", state_dict=lowbit.full_precision_state_dict(model))
    with pytest.warns(UserWarning, match="this model is plain"):
        assert_same(load(tmp_path / "exact").state_dict(), load(source).state_dict())


@pytest.mark.parametrize("route", ["config", "quantize_"])
def test_a_qlora_script_gets_checkpointing_keeps_bf16_and_hears_of_a_rounded_merge(route, tmp_path):
    source = published(tmp_path, dtype=torch.bfloat16)
    base = load(source, LowbitConfig("nf4")) if route == "config" else lowbit.quantize_(load(source), "nf4")
    model = peft.prepare_model_for_kbit_training(base)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert base.model.layers[0].gradient_checkpointing
    assert model.train()(TOKENS).logits.dtype == torch.bfloat16
    model(TOKENS, labels=TOKENS).loss.backward()
    assert all(param.grad.any() for param in model.parameters() if param.requires_grad)

    expected = logits(model)
    for is_safe in (False, True):
        lowbit.notices.forget_warnings()
        with pytest.warns(UserWarning, match="rounds quantized weights again"):
            copy.deepcopy(model).merge_and_unload(safe_merge=is_safe)
    lowbit.notices.forget_warnings()
    merged = lowbit.dequantize_(model).merge_and_unload()
    torch.testing.assert_close(logits(merged), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize("dequantize", [lambda model: model.dequantize(), lowbit.dequantize_])
def test_dequantizing_gives_an_ordinary_model(dequantize, tmp_path):
    model = load(published(tmp_path), LowbitConfig("nf4"))
    expected = logits(model)
    dequantize(model).save_pretrained(tmp_path / "plain")
    again = load(tmp_path / "plain")
    assert not hasattr(again.config, "quantization_config")
    assert_same(logits(again), expected)


@pytest.mark.filterwarnings("ignore:lowbit has no fast")
def test_a_packed_folder_keeps_each_layers_product(tmp_path):
    model = load(published(tmp_path), LowbitConfig("int8"))
    lowbit.quantize_(model, "int8", matmul="int8", matmul_filter_fn=lambda _, name: "mlp" in name)
    model.save_pretrained(tmp_path / "packed")
    opened = load(tmp_path / "packed")
    assert [getattr(x, "matmul", None) for x in opened.modules()] == [
        getattr(x, "matmul", None) for x in model.modules()
    ]
    assert_same(logits(opened), logits(model))


def test_the_footprint_is_the_stored_bytes(tmp_path):
    model = load(published(tmp_path), LowbitConfig("nf4"))
    twin, stored = copy.deepcopy(model), lowbit.memory_report(model).total_bytes
    assert model.get_memory_footprint(return_buffers=False) == stored < model.get_memory_footprint()
    assert lowbit.dequantize_(model).get_memory_footprint(return_buffers=False) == 4 * model.num_parameters()
    assert twin.get_memory_footprint(return_buffers=False) == stored
