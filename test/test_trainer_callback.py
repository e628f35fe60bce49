"""`LowbitCallback` in the real trainers."""

import math

import pytest
import torch
from helpers import assert_same

import lowbit
from lowbit.optim import AdamW4bit

accelerate, datasets, tokenizers, transformers, trl = (
    pytest.importorskip(name) for name in ("accelerate", "datasets", "tokenizers", "transformers", "trl")
)

from lowbit.integrations.transformers import LowbitCallback  # noqa: E402

WORDS = [str(number) for number in range(62)]
TEXTS = [" ".join(WORDS[start : start + 8]) for start in range(48)]


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


class Watcher(transformers.TrainerCallback):
    """It comes before lowbit's callback, as the Trainer's own loggers do."""

    def __init__(self):
        self.kinds, self.norms = set(), []

    def on_pre_optimizer_step(self, *_, model, **__):
        self.kinds.add(type(model.lm_head.weight.grad))

    def on_log(self, *_, logs, **__):
        self.norms += [logs["grad_norm"]] if "grad_norm" in logs else []


def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate([*WORDS, "<end>", "<pad>"])}, "<pad>")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<pad>")


def tiny_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2,
        tie_word_embeddings=True,
    )  # fmt: skip
    return lowbit.quantize_(transformers.LlamaForCausalLM(config), "int12")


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


def test_without_clipping_and_accumulation_it_steps_in_backward_and_changes_no_bit(tmp_path):
    options = {"gradient_accumulation_steps": 1, "max_grad_norm": 0.0}
    (trainer, watcher), (stock, expected) = (run("SFT", tmp_path, mode, **options) for mode in ("auto", None))
    assert watcher.kinds == {type(None)}
    assert watcher.norms == pytest.approx(expected.norms, rel=1e-4)
    assert_same(weights_of(trainer), weights_of(stock))


def test_step_in_backward_follows_accelerates_accumulation():
    def trained(early):
        model, accelerator = tiny_model(), accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
        model, optimizer = accelerator.prepare(model, AdamW4bit(model.parameters()))
        if early:
            lowbit.step_in_backward(optimizer, max_norm=math.inf)
        for tokens in torch.arange(48).view(6, 1, 8):
            with accelerator.accumulate(model):
                accelerator.backward(model(tokens, labels=tokens).loss)
                assert (model.lm_head.weight.grad is None) == (early and accelerator.sync_gradients)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    assert_same(trained(early=True), trained(early=False))


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="Unknown mode 'step'. Choose one of 'auto'"):
        LowbitCallback("step")
