"""lowbit inside the tools that people train with."""

import copy
import warnings

import accelerate
import huggingface_hub
import pytest
import torch
from helpers import assert_same, relative_error, run_python
from pretrained_models import TOKENS, loss_of, new_model, trainer_for
from runs import advance, build, snapshot
from safetensors import torch as safetensors

import lowbit
from lowbit.optim import AdamW8bit


def tiny_model(seed=0):
    return new_model("gpt2", seed=seed)


@pytest.mark.parametrize(
    ("prepare", "optimizer"),
    [
        (lambda model: model, (AdamW8bit, {"lr": 3e-3})),
        (lambda model: model.bfloat16(), (AdamW8bit, {"lr": 3e-3, "master_weight_bits": 32})),
        (lambda model: lowbit.quantize_(model, "fp8"), (AdamW8bit, {"lr": 3e-3})),
        (lambda model: lowbit.quantize_(model.bfloat16(), "fp8"), (AdamW8bit, {"lr": 3e-3})),
        (
            lambda model: lowbit.quantize_(model, "nf4", preserve_init=True),
            (AdamW8bit, {"lr": 3e-3, "master_weight_bits": 32}),
        ),
        (lambda model: lowbit.quantize_(model, "int8"), None),
    ],
    ids=["fp32", "bf16 masters", "fp8", "fp8 as bf16", "nf4 masters", "int8 stock"],
)
def test_the_trainer_trains_and_resumes_exactly(prepare, optimizer, tmp_path):
    model, resumed = prepare(tiny_model()), prepare(tiny_model(seed=1))
    before = loss_of(model)
    trainer_for(model, tmp_path / "a", optimizer, bf16=True).train()
    trainer_for(resumed, tmp_path / "b", optimizer, bf16=True).train(resume_from_checkpoint=tmp_path / "a/checkpoint-3")
    assert loss_of(model) < before - 0.3
    if optimizer is None:  # the weight's own stream of noise is not in a plain checkpoint
        assert loss_of(resumed) == pytest.approx(loss_of(model), rel=0.01)
        return
    assert_same(lowbit.full_precision_state_dict(resumed), lowbit.full_precision_state_dict(model))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_save_pretrained_opens_without_lowbit(dtype, tmp_path):
    model = lowbit.quantize_(tiny_model().to(dtype), "nf4").eval()
    copy.deepcopy(model).save_pretrained(tmp_path)
    torch.save((TOKENS, model(TOKENS).logits.detach()), tmp_path / "expected.pt")
    code = """
        import sys, torch, transformers
        sys.modules["lowbit"] = None
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
        tokens, expected = torch.load(sys.argv[1] + "/expected.pt", weights_only=True)
        assert model.lm_head.weight is model.transformer.wte.weight
        torch.testing.assert_close(model(tokens).logits, expected)
    """
    run_python(code, tmp_path)


@pytest.mark.parametrize("recipe", ["bf16+32", "bf16+24", "nf4+32"])
def test_accelerate_prepare_changes_no_bit(recipe):
    run, expected = advance(*build(recipe), 2), advance(*build(recipe), 5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(run[1], lambda step: 1)
    model, optimizer, _ = accelerate.Accelerator(cpu=True).prepare(*run, scheduler)
    assert_same(snapshot(*advance(model, optimizer, 3, 2)), snapshot(*expected))


@pytest.mark.parametrize("recipe", ["bf16+32", "nf4+32"])
def test_accelerate_saves_and_loads_its_state(recipe, tmp_path):
    accelerators = [accelerate.Accelerator(cpu=True) for _ in range(2)]
    run, resumed = (each.prepare(*build(recipe, seed=seed)) for seed, each in enumerate(accelerators))
    advance(*run, 2)
    accelerators[0].save_state(tmp_path)
    accelerators[1].load_state(tmp_path)
    assert_same(snapshot(*advance(*resumed, 5, 2)), snapshot(*advance(*run, 5, 2)))


def test_safetensors_and_the_hub_write_a_quantized_model(tmp_path):
    model = lowbit.quantize_(tiny_model(), "nf4")
    safetensors.save_model(model, tmp_path / "own.safetensors")
    huggingface_hub.save_torch_model(model, tmp_path)
    for name in ("own", "model"):
        other = lowbit.quantize_(tiny_model(seed=1), "nf4")
        safetensors.load_model(other, tmp_path / f"{name}.safetensors")
        assert_same(other.state_dict(), model.state_dict())


def test_accelerate_takes_a_converted_optimizer_with_frozen_weights():
    def make():
        model, _ = build("fp32")
        model.down.requires_grad_(False)
        return model, lowbit.quantize_optimizer_(torch.optim.RMSprop(model.parameters()), "8bit")

    prepared = accelerate.Accelerator(cpu=True).prepare(*make())
    assert_same(snapshot(*advance(*prepared, 3)), snapshot(*advance(*make(), 3)))


@pytest.mark.parametrize("format", ["nf4", "fp8"])
def test_lora_on_a_frozen_base_trains_saves_and_merges(format, tmp_path):
    peft = pytest.importorskip("peft")
    base = lowbit.quantize_(tiny_model(), format)
    frozen = copy.deepcopy(base)
    model = peft.get_peft_model(
        base, peft.LoraConfig(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True, r=16, lora_alpha=32)
    )
    optimizer, before = (
        AdamW8bit([param for param in model.parameters() if param.requires_grad], lr=0.01),
        loss_of(model),
    )
    for _ in range(10):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = loss_of(model)
    assert trained < before - 0.3
    assert_same(base.transformer.h[0].mlp.c_fc.base_layer.weight, frozen.transformer.h[0].mlp.c_fc.weight)

    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(frozen, tmp_path)
    assert loss_of(reloaded) == trained
    exactly = lowbit.dequantize_(reloaded).merge_and_unload()
    assert loss_of(exactly) == pytest.approx(trained, rel=1e-5)
    with pytest.warns(UserWarning, match="rounds .* again"):
        rounded = model.merge_and_unload().transformer.h[0].mlp.c_fc.weight
    assert rounded.format == format
    assert relative_error(rounded, exactly.transformer.h[0].mlp.c_fc.weight) < 0.2


def test_lightning_fits_checkpoints_and_resumes(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, seed):
            super().__init__()
            torch.manual_seed(seed)
            self.layer = lowbit.quantize_(torch.nn.Linear(12, 400), "fp8", preserve_init=True)

        def training_step(self, batch):
            return self.layer(batch.float()).square().mean()

        def configure_optimizers(self):
            return AdamW8bit(self.parameters(), master_weight_bits=32)

    def fit(seed, epochs, checkpoint=None):
        module = Module(seed)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        trainer = lightning.Trainer(max_epochs=epochs, gradient_clip_val=1.0, **options)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="lightning")
            trainer.fit(module, torch.utils.data.DataLoader(TOKENS, 8), ckpt_path=checkpoint, weights_only=True)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return snapshot(module, trainer.optimizers[0])

    fit(seed=0, epochs=1)
    assert_same(fit(1, 2, tmp_path / "1.ckpt"), fit(0, 2))
