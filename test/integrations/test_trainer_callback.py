"""`LowbitCallback`, and the manual's lines, in the real trainers."""

import math
import re

import accelerate
import datasets
import pytest
import torch
import transformers
import trl
from helpers import ROOT, assert_same, drift
from tiny_trainer import TEXTS, llama, tokenizer

import lowbit
from lowbit.integrations.transformers import LowbitCallback, LowbitConfig
from lowbit.optim import AdamW4bit


class Watcher(transformers.TrainerCallback):
    """It comes before lowbit's callback, as the Trainer's own loggers do."""

    def __init__(self):
        self.kinds, self.norms = set(), []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.kinds.add(type(model.lm_head.weight.grad))

    def on_log(self, *_, logs, **__):
        self.norms += [logs["grad_norm"]] if "grad_norm" in logs else []


def tiny_model(seed=0):
    return lowbit.quantize_(llama(seed), "int12")


def run(kind, folder, mode, seed=0, resume=None, **options):
    model, watcher = tiny_model(seed), Watcher()
    options = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5} | options
    arguments = getattr(trl, f"{kind}Config")(
        folder, max_steps=6, save_steps=2, logging_steps=1, per_device_train_batch_size=2, use_cpu=True, bf16=False,
        report_to=[], disable_tqdm=True, **options,
    )  # fmt: skip
    if kind == "SFT":
        data, extra = {"text": TEXTS}, {}
    else:
        data = {"prompt": ["0 "] * 48, "chosen": TEXTS, "rejected": [text[::-1] for text in TEXTS]}
        extra = {"ref_model": tiny_model().requires_grad_(False)}
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=datasets.Dataset.from_dict(data), processing_class=tokenizer(),
        optimizers=(AdamW4bit(model.parameters(), lr=3e-3), None),
        callbacks=[watcher, *([LowbitCallback(mode)] if mode else [])], **extra,
    )  # fmt: skip
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer, watcher


def progress_of(trainer):
    return trainer.state.log_history[0]["loss"] - trainer.state.log_history[-2]["loss"]


def weights_of(trainer):
    return lowbit.full_precision_state_dict(trainer.model)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
@pytest.mark.parametrize(("mode", "left"), [("auto", lowbit.QuantizedGradient), ("backward", type(None))])
def test_it_accumulates_clips_logs_and_resumes_exactly(kind, mode, left, tmp_path):
    (trainer, watcher), (stock, expected) = run(kind, tmp_path / "a", mode), run(kind, tmp_path / "b", None)
    assert watcher.kinds == {left}
    assert watcher.norms[0] == pytest.approx(expected.norms[0], rel=0.01)
    assert watcher.norms == [entry["grad_norm"] for entry in trainer.state.log_history[:-1]]
    assert progress_of(trainer) == pytest.approx(progress_of(stock), rel=0.05)
    resumed, _ = run(kind, tmp_path / "c", mode, seed=1, resume=tmp_path / "a/checkpoint-2")
    assert_same(weights_of(resumed), weights_of(trainer))
    trainer.model(torch.tensor([[1, 2]])).logits.sum().backward()
    assert type(trainer.model.lm_head.weight.grad) is torch.Tensor  # the hooks go when training ends


@pytest.mark.parametrize("mode", ["gradients", "backward"])
def test_the_trainers_limit_reaches_the_update(mode, tmp_path):
    start, end = lowbit.full_precision_state_dict(tiny_model()), run("SFT", tmp_path, mode, max_grad_norm=1e-12)[0]
    # Adam hides the size of a gradient unless it is far below eps. Unclipped, a norm's weights move by about 0.01.
    assert (weights_of(end)["model.norm.weight"] - start["model.norm.weight"]).abs().max() < 1e-3


def test_without_clipping_and_accumulation_it_steps_in_backward_after_the_first_step(tmp_path):
    options = {"gradient_accumulation_steps": 1, "max_grad_norm": 0.0}
    (trainer, watcher), (stock, expected) = (run("SFT", tmp_path, mode, **options) for mode in ("auto", None))
    assert watcher.kinds == {lowbit.QuantizedGradient, type(None)}
    assert watcher.norms == pytest.approx(expected.norms, rel=0.02)
    assert progress_of(trainer) == pytest.approx(progress_of(stock), rel=0.02)


ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(48).view(6, 8)]


def plain_arguments(folder, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(folder, max_steps=4, **quiet, **options)


def test_it_finds_out_by_itself_that_a_loop_runs_several_backward_passes(tmp_path):
    class TwoPasses(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss + model(**inputs).loss

    def trained(mode):
        model, watcher = tiny_model(), Watcher()
        model.gradient_checkpointing_enable({"use_reentrant": True})
        arguments, callbacks = plain_arguments(tmp_path, max_grad_norm=0), [watcher, LowbitCallback(mode)]
        optimizers = AdamW4bit(model.parameters()), None
        TwoPasses(model, arguments, train_dataset=ROWS, optimizers=optimizers, callbacks=callbacks).train()
        assert type(None) not in watcher.kinds
        return list(model.parameters())

    assert drift(trained("auto"), trained("gradients"), list(tiny_model().parameters())) < 0.3


@pytest.mark.parametrize(
    ("schedule", "extra"), [("linear", {}), ("cosine_with_min_lr", {"min_lr": 1e-5}), ("polynomial", {"lr_end": 1e-5})]
)
@pytest.mark.parametrize("given", [{}, {"lr": 1e-3, "eps": 1e-8}])
def test_the_trainers_options_reach_the_optimizer_unless_it_has_its_own(schedule, extra, given, tmp_path):
    own = {"learning_rate": 2e-5, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-6}

    def trained(optimizer, **options):
        options |= {"lr_scheduler_type": schedule, "lr_scheduler_kwargs": extra, "logging_steps": 1, "warmup_steps": 1}
        trainer = transformers.Trainer(
            tiny_model(), plain_arguments(tmp_path, **options), train_dataset=ROWS, optimizer_cls_and_kwargs=optimizer
        )
        trainer.add_callback(LowbitCallback())
        trainer.train()
        rates = [entry["learning_rate"] for entry in trainer.state.log_history[:-1]]
        return rates, [(group["betas"], group["eps"]) for group in trainer.optimizer.param_groups]

    stock = own | ({"learning_rate": 1e-3, "adam_epsilon": 1e-8} if given else {})
    assert trained((AdamW4bit, dict(given)), **own) == trained(None, **stock)


def test_lightning_clips_in_mixed_precision():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(4))

        def training_step(self, batch, index):
            return self.weight.sum()

        def configure_optimizers(self):
            return lowbit.optim.SGD8bit(self.parameters(), lr=1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", precision="bf16-mixed", gradient_clip_val=0.5, **quiet)
    trainer.fit(module := Module(), [0])
    assert module.weight.norm().item() == pytest.approx(0.5, rel=1e-4)


def test_step_in_backward_follows_accelerates_accumulation():
    def trained(early):
        model, accelerator = tiny_model(), accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer = accelerator.prepare(model, AdamW4bit(model.parameters()))
        model(torch.tensor([[1, 2]])).logits.sum().backward(), optimizer.step(), optimizer.zero_grad()
        if early:
            lowbit.step_in_backward(optimizer, max_norm=math.inf)
        for number, tokens in enumerate(torch.arange(48).view(6, 1, 8)):
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens, labels=tokens).loss)
                assert (model.lm_head.weight.grad is None) == (early and number == 5)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_same(trained(early=True), trained(early=False))


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="Unknown mode 'step'. Choose one of 'auto'"):
        LowbitCallback("step")


def line_in_the_manual(tool):
    return re.search(rf"^\| `?{tool}`? \| `(.*?)`", (ROOT / "docs/trainers.md").read_text(), re.M)[1]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_manuals_line_for_trl_trains(kind, tmp_path):
    for part in (lowbit.dequantize_(tiny_model()), tokenizer()):
        part.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=LowbitConfig("int12"))
    args = getattr(trl, f"{kind}Config")(tmp_path / "out", max_steps=2, use_cpu=True, bf16=False, report_to=[])
    data = {"text": TEXTS} if kind == "SFT" else {"prompt": ["0 "] * 47, "chosen": TEXTS[1:], "rejected": TEXTS[:-1]}
    scope = globals() | {"model": model, "args": args, "data": datasets.Dataset.from_dict(data)}
    weight = model.model.layers[0].mlp.up_proj.weight
    before = weight.dequantize()
    trainer = eval(line_in_the_manual(f"{kind}Trainer"), scope | {f"{kind}Trainer": getattr(trl, f"{kind}Trainer")})
    trainer.train()
    assert trainer.optimizer.state[weight]["exp_avg"].format == "4bit"
    assert not weight.dequantize().equal(before)


def test_the_manuals_line_for_diffusers_trains():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [32]}
    unet, images = pytest.importorskip("diffusers").UNet2DModel(8, **blocks), torch.randn(2, 3, 8, 8)
    optimizer, losses = eval(line_in_the_manual("diffusers"), vars(lowbit.optim) | {"lowbit": lowbit, "unet": unet}), []
    for _ in range(5):
        losses.append((unet(images, 1).sample - images).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert unet.conv_out.weight.format == "int12"
    assert losses[-1] < 0.95 * losses[0]


def test_the_manuals_line_for_lightning_trains():
    lightning, scope = pytest.importorskip("lightning"), dict(vars(lowbit.optim))
    exec(line_in_the_manual("Lightning"), scope)

    class Module(lightning.LightningModule):
        configure_optimizers = scope["configure_optimizers"]

        def training_step(self, batch):
            return self.layer(batch).square().mean()

    module, options = Module(), {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module.layer = torch.nn.Linear(128, 64)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(2, 128)))
    state = trainer.optimizers[0].state[module.layer.weight]
    assert (state["step"], state["exp_avg"].format) == (2, "8bit")
