"""`plan`, against the tensors that a real step holds."""

import json
import weakref

import pytest
import torch
import transformers
from tiny_trainer import trainer_for
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowbit
from lowbit import cli
from lowbit.insight.sizes import parse_size

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2}
LLAMA = transformers.LlamaConfig(vocab_size=1024, **SIZES)


class RealPeak(TorchDispatchMode):
    """Of the storages that operators make on the CPU."""

    def __init__(self):
        super().__init__()
        self.peak, self.live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(each, lowbit.QuantizedTensor) for each in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        storages = [x.untyped_storage() for x in tree_leaves(result) if type(x) is torch.Tensor and x.is_cpu]
        self.live.update({each: each.nbytes() for each in storages})
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(("row", "accumulation"), [("stock", 1), ("safest", 2), ("smallest", 1), ("smallest", 2)])
def test_the_peak_is_that_of_a_trainer(row, accumulation, tmp_path):
    with RealPeak() as real:
        model = transformers.AutoModelForCausalLM.from_config(LLAMA, dtype=torch.bfloat16)
        options = {"gradient_accumulation_steps": accumulation, "activation_checkpointing": True}
        trainer = trainer_for(
            model, tmp_path, max_steps=2, save_strategy="no", per_device_train_batch_size=12, **options
        )
        if row != "stock":
            lowbit.apply_recipe(trainer, row)
        real.peak = 0
        trainer.train()
    assert lowbit.plan(LLAMA, 12, 8, accumulation).peak_bytes[row] == pytest.approx(real.peak, rel=0.1)


def test_each_option_moves_the_right_figure():
    def row(name="smallest", **options):
        return lowbit.plan(LLAMA, **{"sequence_length": 256} | options).rows[name]

    usual = row()
    assert row(batch_size=2).activations == pytest.approx(2 * usual.activations, rel=0.05)
    assert row(activation_checkpointing=False).activations > 2 * usual.activations
    assert row(chunked_loss=True).activations < usual.activations / 2
    assert 0.5 < usual.gradients / row("balanced").gradients < 0.55  # 8 bits and their scales, for 16
    assert row(accumulation_steps=2).peak > usual.peak
    assert row(devices=4).state == usual.state // 4
    offload = row("offload", accumulation_steps=2)
    assert offload.state == offload.gradients == 0
    assert offload.weights == pytest.approx(usual.weights * 1.0625 / 1.5625, rel=0.01)
    assert offload.host > usual.state + usual.weights - offload.weights
    assert row("qlora", lora_rank=64).state > 1.5 * row("qlora", lora_rank=32).state
    pairs = row(trainer="dpo")
    assert (pairs.weights, pairs.activations) == pytest.approx((2 * usual.weights, 2 * usual.activations), rel=0.05)
    assert row(trainer="grpo", accumulation_steps=64).peak > row(trainer="grpo", accumulation_steps=2).peak


def test_the_adapter_of_a_mixture_of_experts_is_pefts():
    peft, config = (
        pytest.importorskip("peft"),
        transformers.Qwen3MoeConfig(**SIZES, vocab_size=64, num_key_value_heads=2),
    )
    with torch.device("meta"):
        model = peft.get_peft_model(
            transformers.Qwen3MoeForCausalLM(config), peft.LoraConfig(r=16, target_modules="all-linear")
        )
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert lowbit.plan(config, sequence_length=8).rows["qlora"].gradients == pytest.approx(trained, rel=0.05)


def test_a_frozen_published_base_is_planned_without_residuals():
    published = type(LLAMA)(**LLAMA.to_dict())
    published.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    plain, found = (lowbit.plan(each, sequence_length=8).rows["qlora"].weights for each in (LLAMA, published))
    assert found == plain


def test_the_advice_is_the_safest_row_that_fits():
    peaks = lowbit.plan(LLAMA, sequence_length=8).needed_bytes
    for name in ("safest", "balanced", "smallest", "offload"):
        plan = lowbit.plan(LLAMA, sequence_length=8, memory=peaks[name])
        assert (plan.recommended, plan.longest_sequence) == (name, 8)
        assert peaks[name] - plan.peak_bytes[name] > 1e9
        assert "lowbit.apply_recipe(trainer, " in str(plan).splitlines()[-1]


@pytest.mark.parametrize(
    ("options", "change", "advice"),
    [
        ({"activation_checkpointing": False}, {"activation_checkpointing": True}, "activation checkpointing"),
        ({"batch_size": 4}, {"batch_size": 1, "accumulation_steps": 4}, "a batch of 1 in 4 micro-batches"),
        ({}, {"sequence_length": 256}, "sequences of 256 tokens"),
        ({"sequence_length": 8}, {"devices": 4}, "4 devices"),
    ],
)
def test_when_nothing_fits_it_names_a_change_that_does(options, change, advice):
    config = transformers.LlamaConfig(vocab_size=256, **SIZES | {"num_hidden_layers": 16 if "devices" in change else 4})
    options = {"sequence_length": 1024, "trainer": "sft"} | options
    nearest = lowbit.plan(config, **options).nearest
    memory = lowbit.plan(config, **options | change).needed_bytes[nearest] + 50_000
    found = lowbit.plan(config, memory=memory, **options)
    assert (found.recommended, found.smallest_change) == (None, (nearest, advice))
    assert str(found).endswith(f'"{nearest}" would fit with {advice}.')


@pytest.mark.parametrize("trainer", [None, "sft", "dpo", "grpo"])
def test_the_longest_sequence_fits(trainer):
    options = {"accumulation_steps": 64, "memory": "1.2GB", "trainer": trainer}
    found = lowbit.plan(LLAMA, sequence_length=128, **options)
    assert found.longest_sequence > 256
    assert lowbit.plan(LLAMA, sequence_length=found.longest_sequence, **options).fits[found.recommended]


def test_the_longest_sequence_follows_attention_that_grows_with_the_square_and_the_models_own_limit():
    config = transformers.BloomConfig(vocab_size=256, n_layer=2, hidden_size=64, n_head=4)
    found = lowbit.plan(config, sequence_length=1024, memory="2GB")
    lengths = (found.longest_sequence, found.longest_sequence * 5 // 4)
    needed = [lowbit.plan(config, sequence_length=each).needed_bytes[found.recommended] for each in lengths]
    assert needed[0] <= 2e9 < needed[1]
    config = transformers.GPT2Config(n_layer=1, n_positions=300)
    assert lowbit.plan(config, sequence_length=128, memory="24GB").longest_sequence == 300
    config = transformers.MptConfig(n_layers=1, d_model=64, max_seq_len=300)
    assert 128 <= lowbit.plan(config, sequence_length=128, memory="24GB").longest_sequence <= 300


def test_experts_are_traced_in_fp32_too():
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=1))
    assert lowbit.plan(model, sequence_length=64).why_untraced is None


def test_when_no_change_would_do_it_names_the_memory():
    assert str(lowbit.plan(LLAMA, memory="1GB")).endswith("which needs 1.0 GB.")


@pytest.mark.parametrize(
    ("format", "layout", "options"),
    [
        ("int4", "compressed-tensors", {"block_size": 128, "zero_point": True}),
        ("nvfp4", "modelopt", {}),
        ("fp8", "fp8", {"block_size": (128, 128)}),
        ("nf4", "bitsandbytes", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:The export is sound")
def test_a_published_mixture_of_experts_is_planned_from_its_config_alone(format, layout, options, tmp_path):
    config = LLAMA if format == "nf4" else transformers.MixtralConfig(vocab_size=256, num_key_value_heads=2, **SIZES)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    lowbit.export_pretrained(lowbit.quantize_(model, format, **options), tmp_path, layout)
    model = lowbit.load_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    real = lowbit.memory_report(model, lowbit.optim.AdamW4bit(model.parameters())).bytes
    for plan in (lowbit.plan(tmp_path, sequence_length=64), lowbit.plan(model, sequence_length=64)):
        assert plan.why_untraced is None
        assert (plan.rows["balanced"].weights, plan.rows["balanced"].state) == pytest.approx(
            (real["weights"], real["state"]), rel=0.01
        )
        assert plan.rows["stock"].weights == pytest.approx(2 * model.num_parameters(), rel=0.01)
        assert plan.description.endswith(format)


def test_a_model_is_left_as_it_was():
    model = transformers.LlamaForCausalLM(LLAMA).eval()
    before, random_state = (repr(model), model.config.to_dict()), torch.get_rng_state()
    assert lowbit.plan(model).rows["stock"].state == 8 * model.num_parameters()
    assert (repr(model), model.config.to_dict()) == before
    assert not any([model.training, model.is_gradient_checkpointing, model.lm_head.weight.is_meta])
    assert torch.get_rng_state().equal(random_state)


def test_a_model_that_cannot_be_traced_gets_its_resting_sizes():
    plan = lowbit.plan(torch.nn.Sequential(torch.nn.Linear(1024, 1024, bias=False)), memory="1012MB")
    assert plan.peak_bytes["stock"] == 16 * 1024**2
    assert (plan.fits["stock"], plan.fits["smallest"], plan.recommended) == (False, None, None)
    assert "could not be traced" in " ".join(str(plan).split())


@pytest.mark.parametrize(
    ("text", "size"),
    [("24GB", 24e9), ("24 GiB", 24 << 30), ("24g", 24e9), (" 1.5\u00a0tb\n", 1.5e12), ("512Mi", 1 << 29), (24e9, 24e9)],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["24", 24, "", "-1GB", "24,5 GB", "GB", "24 GBs", True, float("nan"), "1e999"])
def test_other_sizes_are_refused(text):
    with pytest.raises(ValueError, match="as in 24GB"):
        parse_size(text)


def test_the_command(tmp_path, capsys):
    LLAMA.save_pretrained(tmp_path)
    assert cli.main(["plan", "--sequence-length", "64", "--json", "--memory", "1", "GiB", str(tmp_path)]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["memory"], found["recommended"]) == (1 << 30, "safest")
    assert found["peak_bytes"] == lowbit.plan(LLAMA, sequence_length=64).peak_bytes
    for words, message in [
        ([str(tmp_path / "absent")], "no folder"),
        ([str(tmp_path), "--devices", "0"], "devices must"),
        ([""], "name the model"),
        (["--memory", "24", "GiB"], "name the model"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["plan", *words])
        assert message in capsys.readouterr().err
