"""`apply_recipe` in the real trainers, against the same trainers without it."""

import contextlib
import json
import logging
import shutil
import sys
import types
import weakref
import zlib
from unittest import mock

import datasets
import peft
import pytest
import safetensors.torch
import torch
import transformers
import trl
from helpers import assert_same, exact, largest_tensor_made, relative_error, run_python
from tiny_trainer import TEXTS, llama, tokenizer, trainer_for

import lowbit
from lowbit.integrations.transformers import LowbitCallback
from lowbit.integrations.trl import lean_loss
from lowbit.optim.step.base import unwrapped
from lowbit.pretrained import exact_weights
from lowbit.tensor import QuantizedWeight

ROWS = torch.arange(16).view(2, 8)


def with_recipe(recipe, *args, **options):
    trainer = trainer_for(*args, **options)
    lowbit.apply_recipe(trainer, recipe)
    return trainer


def trained(trainer, resume=None):
    trainer.train(resume and str(resume))
    return values_of(trainer.model)


def values_of(model):
    return torch.cat([exact(param).float().flatten() for param in model.parameters()])


def assert_follows(ours, stock, start):
    """4-bit state and 12-bit weights add noise to each update, but do not change its length."""
    moved, wanted = ours - start, stock - start
    assert (moved * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.07)
    assert relative_error(moved, wanted) < 0.35


@pytest.mark.parametrize("recipe", ["safest", "balanced", "smallest"])
@pytest.mark.parametrize(("accumulation", "max_norm"), [(1, 0), (1, 1), (2, 1)])
def test_it_follows_the_stock_run_and_resumes_exactly(recipe, accumulation, max_norm, tmp_path, caplog):
    options = {"gradient_accumulation_steps": accumulation, "weight_decay": 20.0, "adam_beta1": 0.7, "warmup_steps": 2}
    options["max_grad_norm"] = max_norm
    stock = trained(trainer_for(llama(dtype=torch.bfloat16).float(), tmp_path / "stock", **options))
    trainer = with_recipe(recipe, llama(dtype=torch.bfloat16), tmp_path, **options)
    with caplog.at_level(logging.INFO, "lowbit"):
        ours = trained(trainer)
    assert_follows(ours, stock, values_of(llama(dtype=torch.bfloat16)))
    assert f'applied the recipe "{recipe}"' in caplog.text
    assert "AdamW with 4bit state" in caplog.text
    assert ("int12" in caplog.text, "master" in caplog.text) == (recipe == "smallest", recipe == "safest")
    assert ("during backward" in caplog.text) == (recipe == "smallest" and not max_norm)
    resumed = with_recipe(recipe, llama(1, torch.bfloat16), tmp_path / "again", **options)
    assert_same(trained(resumed, tmp_path / "checkpoint-2"), ours)


def test_it_gives_the_bits_of_the_same_recipe_written_out(tmp_path):
    options = {"adam_beta2": 0.9, "adam_epsilon": 1e-4, "weight_decay": 0.1, "gradient_accumulation_steps": 2}
    parts = {"optimizer_cls_and_kwargs": (lowbit.optim.AdamW4bit, {}), "callbacks": [LowbitCallback()]}
    by_hand = trainer_for(lowbit.quantize_(llama(), "int12", lambda *_: True), tmp_path, parts, **options)
    assert_same(trained(with_recipe("smallest", llama(), tmp_path, **options)), trained(by_hand))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_save_holds_what_the_layers_see_in_the_models_dtype(dtype, tmp_path):
    trainer = with_recipe("smallest", llama(dtype=dtype), tmp_path)
    trainer.train()
    trainer.save_model(tmp_path / "final")
    trainer.model.save_pretrained(tmp_path / "sharded", max_shard_size="100kB")
    for name in ("checkpoint-6", "final", "sharded"):
        tensors = [
            x for file in (tmp_path / name).glob("*.safetensors") for x in safetensors.torch.load_file(file).values()
        ]
        assert {x.dtype for x in tensors} == {dtype}
        assert_same(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)(ROWS).logits, trainer.model(ROWS).logits
        )
    assert not (tmp_path / "final/lowbit").exists()


def published(folder):
    lowbit.export_pretrained(lowbit.quantize_(llama(), "int4"), folder, "compressed-tensors")
    return folder


@pytest.mark.parametrize("recipe", ["safest", "smallest"])
def test_a_published_model_keeps_its_format_through_checkpoints_and_the_final_save(recipe, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = published(tmp_path / "source")
    trainer = with_recipe(recipe, lowbit.load_pretrained(source), tmp_path, learning_rate=1e-2)
    ours = trained(trainer)
    resumed = with_recipe(recipe, lowbit.load_pretrained(source), tmp_path / "again", learning_rate=1e-2)
    assert_same(trained(resumed, tmp_path / "checkpoint-4"), ours)
    trainer.save_model(tmp_path / "final")
    config = json.loads((tmp_path / "final/config.json").read_text())
    assert config["quantization_config"] == json.loads((source / "config.json").read_text())["quantization_config"]
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(served(ROWS).logits, trainer.model(ROWS).logits)
    shutil.rmtree(tmp_path / "checkpoint-4/lowbit")
    with pytest.raises(FileNotFoundError, match="lacks lowbit"):
        resumed.train(str(tmp_path / "checkpoint-4"))


@pytest.mark.parametrize("is_published", [False, True])
def test_the_best_model_comes_back_whole(is_published, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "save_total_limit": 1}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "lr_scheduler_type": "constant"}
    source = published(tmp_path / "source")
    models = [lowbit.load_pretrained(source) if is_published else llama() for _ in range(2)]
    trainer = with_recipe("smallest", models[0], tmp_path, **options)
    best = trained(trainer)
    assert trainer.state.best_global_step == 2
    assert_same(best, trained(with_recipe("smallest", models[1], tmp_path / "short", **options, max_steps=2)))


def test_the_hub_gets_a_model_that_needs_no_lowbit(tmp_path, monkeypatch):
    uploads, api = [], mock.Mock()
    api.create_repo.return_value.repo_id = "user/model"
    api.upload_folder.side_effect = lambda folder_path, **_: (
        uploads.append(safetensors.torch.load_file(f"{folder_path}/model.safetensors")) or mock.Mock()
    )
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: api)
    monkeypatch.setattr(transformers.Trainer, "create_model_card", lambda *_, **__: None)
    trainer = with_recipe("smallest", llama(dtype=torch.bfloat16), tmp_path, push_to_hub=True, max_steps=2)
    trainer.train()
    trainer.push_to_hub()
    assert len(uploads) == 2
    for name, weight in trainer.model.named_parameters():
        assert all(upload[name].equal(weight) and upload[name].dtype == torch.bfloat16 for upload in uploads)


def adapted(base):
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(r=32, target_modules="all-linear", modules_to_save=["norm"]))


@pytest.mark.parametrize("base_format", [None, "nf4"])
def test_an_adapter_stays_plain_over_a_small_base(base_format, tmp_path):
    def model():
        return adapted(lowbit.quantize_(llama(), base_format) if base_format else llama())

    trainer = with_recipe("smallest", model(), tmp_path)
    formats = {(getattr(x, "format", None), x.requires_grad) for x in trainer.model.parameters() if x.dim() > 1}
    assert formats - {(None, False)} == {(base_format or "int12", False), (None, True)}
    start, ours = values_of(trainer.model), trained(trainer)
    stock = trained(trainer_for(model(), tmp_path / "stock"))
    assert relative_error(ours - start, stock - values_of(model())) < 0.1
    assert_same(trained(with_recipe("smallest", model(), tmp_path / "again"), tmp_path / "checkpoint-2"), ours)
    assert not (tmp_path / "checkpoint-6/lowbit").exists()
    served = peft.PeftModel.from_pretrained(model().unload(), tmp_path / "checkpoint-6")
    assert relative_error(served(ROWS).logits, trainer.model(ROWS).logits) < 0.01


def test_frozen_weights_are_saved_as_they_were(tmp_path):
    model = llama()
    before = model.model.embed_tokens.weight.requires_grad_(False).clone()
    with_recipe("smallest", model, tmp_path).train()
    assert_same(
        safetensors.torch.load_file(tmp_path / "checkpoint-6/model.safetensors")["model.embed_tokens.weight"], before
    )


@pytest.mark.parametrize(
    ("optim", "name"),
    [
        *[("sgd", "SGD"), ("adafactor", "Adafactor"), ("adagrad", "Adagrad"), ("schedule_free_adamw", "AdamWSch")],
        *[("paged_adamw_8bit", "AdamW"), ("lion_8bit", "Lion"), ("ademamix", "AdEMAMix"), ("rmsprop_bnb", "RMSprop")],
    ],
)
@pytest.mark.filterwarnings("ignore:.*Paged")
def test_it_keeps_the_algorithm(optim, name, tmp_path):
    pytest.importorskip("bitsandbytes"), pytest.importorskip("schedulefree")
    options = {"optim": optim, "weight_decay": 0.1, "learning_rate": 0.3 if optim == "sgd" else 1e-3}
    options |= {"gradient_accumulation_steps": 2, "save_strategy": "no"}
    trainer = with_recipe("smallest", llama(), tmp_path, **options)
    start, ours = values_of(trainer.model), trained(trainer)
    stock = trained(trainer_for(llama(), tmp_path, **options))
    assert type(unwrapped(trainer.optimizer)).__name__.startswith(name)
    assert_follows(ours - start, stock - values_of(llama()), 0)


def test_a_given_optimizer_keeps_its_groups_and_its_schedule(tmp_path):
    def run(cls, recipe):
        optimizer = cls([{"params": (model := llama()).model.layers.parameters(), "lr": 3e-3}], weight_decay=0)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        trainer = trainer_for(model, tmp_path, {"optimizers": (optimizer, schedule)}, save_strategy="no")
        if recipe:
            lowbit.apply_recipe(trainer, recipe)
        return trained(trainer)

    stock = run(torch.optim.AdamW, None)
    for cls in (torch.optim.AdamW, lowbit.optim.AdamW8bit, pytest.importorskip("torchao.optim").AdamW4bit):
        assert_follows(run(cls, "balanced"), stock, values_of(llama()))


def test_model_init_and_a_second_run(tmp_path):
    trainer = with_recipe("smallest", None, tmp_path, {"model_init": lambda: llama()})
    assert_same(trained(trainer), trained(trainer))
    assert trainer.model.lm_head.weight.format == "int12"


class TwoPasses(transformers.Trainer):
    def training_step(self, *args):
        return super().training_step(*args) + super().training_step(*args)


class Masking(transformers.Trainer):
    def training_step(self, model, *args):
        loss = super().training_step(model, *args)
        if (gradient := model.model.layers[0].mlp.up_proj.weight.grad) is not None:
            gradient.zero_()
        return loss


@pytest.mark.parametrize("cls", [TwoPasses, Masking])
def test_a_loop_that_needs_its_gradients_keeps_them(cls, tmp_path):
    options = {"cls": cls, "max_grad_norm": 0}
    stock = trained(trainer_for(llama(), tmp_path, **options))
    assert_follows(trained(with_recipe("smallest", llama(), tmp_path, **options)), stock, values_of(llama()))


def test_a_callback_sees_the_gradients_and_the_users_own_mode_counts(tmp_path):
    class Reader(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(type(model.lm_head.weight.grad))

    for callbacks, max_norm, kind in [
        ([Reader()], 0, lowbit.QuantizedGradient),
        ([LowbitCallback("backward"), Reader()], 1, type(None)),
    ]:
        seen = []
        with_recipe("smallest", llama(), tmp_path, {"callbacks": callbacks}, max_grad_norm=max_norm).train()
        assert seen == [kind] * 6


def test_bad_input_is_refused_before_anything_changes(tmp_path):
    trainer = trainer_for(model := llama(), tmp_path, optim="galore_adamw_layerwise")
    with pytest.raises(ValueError, match="updates the weights itself"):
        lowbit.apply_recipe(trainer, "smallest")
    with pytest.raises(ValueError, match="Unknown recipe 'small'. Choose one of 'safest'"):
        lowbit.apply_recipe(trainer, "small")
    with pytest.raises(TypeError, match="Pass the trainer itself"):
        lowbit.apply_recipe(model, "smallest")
    with pytest.raises(TypeError, match="LBFGS"):
        with_recipe("smallest", model, tmp_path, {"optimizers": (torch.optim.LBFGS(model.parameters()), None)})
    assert not any(isinstance(param, QuantizedWeight) for param in model.parameters())
    lowbit.apply_recipe(trainer := with_recipe("smallest", model, tmp_path), "smallest")
    with pytest.raises(RuntimeError, match="has the recipe 'smallest' already"):
        lowbit.apply_recipe(trainer, "safest")


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_trl(kind, tmp_path):
    def run(recipe):
        options = {"max_steps": 4, "logging_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}
        data = {"text": TEXTS} if kind == "SFT" else {"prompt": TEXTS, "chosen": [" 1"] * 48, "rejected": [" 2"] * 48}
        trainer = getattr(trl, f"{kind}Trainer")(
            llama(),
            args=getattr(trl, f"{kind}Config")(tmp_path, learning_rate=3e-4, **options),
            train_dataset=datasets.Dataset.from_dict(data),
            processing_class=tokenizer(),
            **({"ref_model": llama()} if kind == "DPO" else {}),
        )
        if recipe:
            lowbit.apply_recipe(trainer, recipe)
        trainer.train()
        return trainer.state.log_history

    ours, stock = run("smallest"), run(None)
    assert ours[0].get("rewards/margins", 0) == pytest.approx(0, abs=1e-6)
    for key in ("loss", "entropy", "grad_norm"):
        assert [x[key] for x in ours[:4]] == pytest.approx([x[key] for x in stock[:4]], rel=0.03)


def test_a_release_of_trl_with_another_loss_keeps_it_and_says_so_once(monkeypatch):
    monkeypatch.delattr(pytest.importorskip("trl.trainer.utils"), "_ChunkedLogProbFunction", raising=False)
    with pytest.warns(UserWarning, match="cannot replace the loss") as seen:
        lean_loss(), lean_loss()
    assert len(seen) == 1


@pytest.mark.parametrize(("temperature", "softcap", "scale"), [(1.0, None, 1.0), (0.7, 3.0, 1.5)])
def test_the_lean_loss_is_trls(temperature, softcap, scale, monkeypatch):
    utils = pytest.importorskip("trl.trainer.utils")
    if not hasattr(utils, "_ChunkedLogProbFunction"):
        pytest.skip("this release of TRL has another loss")
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)
    inputs = [torch.randn(shape).div(3).requires_grad_() for shape in [(9, 128), (700, 128), (700,)]]
    targets = torch.cat([(inputs[0] @ inputs[1].T + inputs[2]).argmax(1)[:4], torch.randint(700, (5,))])

    def results():
        outputs = ("log_probs", "entropy", "is_top1")
        found = utils._ChunkedLogProbFunction.apply(
            *inputs, targets, temperature, 300, softcap, scale, outputs, None, None, None
        )
        return found, torch.autograd.grad((found[0] * targets / 700).sum() + found[1].square().sum(), inputs)

    with lean_loss():
        ours = results()
    theirs = results()
    assert type(ours[0][1].grad_fn) is not type(theirs[0][1].grad_fn)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_the_head_stays_plain_for_cut_cross_entropy(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "cut_cross_entropy", types.ModuleType("cut_cross_entropy"))
    model = with_recipe("smallest", llama(tie_word_embeddings=False), tmp_path).model
    assert (type(model.lm_head.weight), model.model.embed_tokens.weight.format) == (torch.nn.Parameter, "int12")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_quantizing_lets_go_of_the_mapped_file(tmp_path):
    llama(dtype=torch.bfloat16).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with open("/proc/self/maps") as before:
        assert str(tmp_path) in before.read()
    lowbit.quantize_(model, "int12")
    with open("/proc/self/maps") as after:
        assert str(tmp_path) not in after.read()


def test_saving_decodes_one_weight_at_a_time(tmp_path, monkeypatch):
    config = transformers.MixtralConfig(
        vocab_size=64, hidden_size=128, intermediate_size=128, num_hidden_layers=2, num_attention_heads=8
    )
    model = lowbit.quantize_(transformers.MixtralForCausalLM(config), "int12")
    dequantize, decoded, most = QuantizedWeight.dequantize, weakref.WeakSet(), []

    def counted(*args):
        decoded.add(values := dequantize(*args))
        most.append(sum(map(torch.numel, decoded)))
        return values

    with monkeypatch.context() as patch:
        patch.setattr(QuantizedWeight, "dequantize", counted)
        patch.setattr("lowbit.tensor.entry.StateDictEntry._in_memory", None)
        model.save_pretrained(tmp_path)
    assert max(most) <= 2 * 128 * 128
    monkeypatch.setattr("lowbit.kernels.library.few_rows.FEWEST_ELEMENTS", 1 << 30)  # it sums in another order
    assert_same(transformers.MixtralForCausalLM.from_pretrained(tmp_path)(ROWS).logits, model.eval()(ROWS).logits)


def test_importing_lowbit_patches_no_trainer():
    run_python("""
        import transformers
        before = dict(vars(transformers.Trainer))
        import lowbit, lowbit.cli, lowbit.integrations.transformers.trainer
        assert dict(vars(transformers.Trainer)) == before
    """)


@pytest.mark.parametrize("recipe", ["safest", "balanced", "smallest"])
def test_a_healthy_run_has_no_problems_and_its_loggers_hear_so(recipe, tmp_path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, _, state, *__, logs, **___):
            heard.update({state.global_step: logs["lowbit/problems"]} if "lowbit/noise_to_weight" in logs else {})

    heard, options = {}, {"learning_rate": 2e-5, "logging_steps": 100, "save_strategy": "no"}
    parts = {"callbacks": [Logger(), LowbitCallback(diagnose_every=3)]}
    watched = with_recipe(recipe, llama(dtype=torch.bfloat16), tmp_path, parts, **options)
    assert_same(trained(watched), trained(with_recipe(recipe, llama(dtype=torch.bfloat16), tmp_path, **options)))
    assert heard == {3: 0, 6: 0}
    assert lowbit.diagnose(watched.model, watched.optimizer).problems == {}


def test_trls_and_ligers_losses_never_decode_a_head_whole(monkeypatch):
    """Liger's calls are written out, as its kernels need a GPU."""
    monkeypatch.setattr("lowbit.kernels.chunks.CPU_CHUNK_SIZE", 4096)
    head, hidden = torch.nn.Parameter(lowbit.quantize(torch.randn(2048, 128), "int12")), torch.randn(4, 128)
    logits, for_hidden, utils = torch.empty(4, 2048), torch.empty(4, 128), pytest.importorskip("trl.trainer.utils")
    with largest_tensor_made() as largest, torch.no_grad():
        torch.mm(hidden, head.t(), out=logits), torch.mm(logits, head, out=for_hidden)
        if hasattr(utils, "_ChunkedLogProbFunction"):
            utils._ChunkedLogProbFunction.apply(hidden, head, None, torch.arange(4), 1.0, 2048)
    assert largest.nbytes <= head.numel() // 2
    torch.testing.assert_close(for_hidden, hidden @ head.dequantize().T @ head.dequantize(), rtol=1e-3, atol=1e-1)
    assert type(torch.zeros_like(head)) is type(torch.zeros_like(head, dtype=torch.float32)) is torch.Tensor


@pytest.mark.parametrize("second", ["balanced", None])
def test_exact_weights_that_an_earlier_run_left_in_the_folder_are_not_used(second, tmp_path):
    def run(resume=None):
        trainer = trainer_for(llama(2), tmp_path)
        if second or resume:
            lowbit.apply_recipe(trainer, "balanced")
        return trained(trainer, resume)

    with_recipe("smallest", llama(1), tmp_path).train()
    whole = run()
    with contextlib.nullcontext() if second else pytest.warns(UserWarning, match="has changed since it was saved"):
        resumed = run(tmp_path / "checkpoint-2")
    assert_follows(resumed, whole, values_of(llama(2)))


@pytest.mark.parametrize("step", [0, 2])
def test_an_interrupted_run_leaves_the_model_free(step, tmp_path):
    class Interrupted(transformers.Trainer):
        def training_step(self, *args):
            if self.state.global_step == step:
                raise KeyboardInterrupt
            return super().training_step(*args)

    first = with_recipe(
        "smallest", model := llama(), tmp_path, {"callbacks": [LowbitCallback("backward")]}, cls=Interrupted
    )
    with pytest.raises(KeyboardInterrupt):
        first.train()
    before = values_of(model)
    assert_same(trained(trainer_for(model, tmp_path, learning_rate=0, gradient_accumulation_steps=2)), before)


def test_prompt_tuning_counts_as_an_adapter(tmp_path):
    model = peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=40))
    with_recipe("smallest", model, tmp_path).train()
    matrices = [param for param in model.parameters() if param.dim() == 2]
    assert all(isinstance(param, QuantizedWeight) != param.requires_grad for param in matrices)


def test_a_subclass_may_have_a_save_model_of_its_own_and_gradients_may_stay_plain(tmp_path):
    class Own(transformers.Trainer):
        def save_model(self, output_dir=None):
            super().save_model(output_dir)

        def training_step(self, model, *args):
            loss = super().training_step(model, *args)
            assert type(model.lm_head.weight.grad) is torch.Tensor
            return loss

    trainer = with_recipe(
        "smallest", llama(), tmp_path, {"callbacks": [LowbitCallback("plain")]}, Own, save_strategy="no"
    )
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "model.safetensors").exists()


def test_the_fingerprint_of_a_checkpoint_stays_as_it_was_released(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(data := bytes(range(251)) * 8192)
    samples = b"".join(data[start : start + 1024] for start in range(0, len(data), len(data) // 1024))
    (tmp_path / "lowbit").mkdir()
    (tmp_path / "lowbit/fingerprint").write_text(str(zlib.crc32(samples)))
    assert exact_weights.are_current(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(data[1:])
    with pytest.warns(UserWarning, match="has changed since it was saved"):
        assert not exact_weights.are_current(tmp_path)
