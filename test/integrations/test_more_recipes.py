"""The recipes "offload", "qlora" and "auto", references in TRL's trainers, and loops that drop a batch."""

import functools
import math
import types

import datasets
import peft
import pytest
import torch
import transformers
import trl
from helpers import assert_same, exact, relative_error
from tiny_trainer import TEXTS, llama, tokenizer, trainer_for

import lowbit
from lowbit.conversion import quantize_like_
from lowbit.integrations.transformers import auto
from lowbit.integrations.transformers.lengths import longest_sequence
from lowbit.tensor import access

OPTIONS = {"max_steps": 1, "logging_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": []}


def values_of(model):
    return torch.cat([exact(param).float().flatten() for param in model.parameters()])


def with_recipe(recipe, *args, **options):
    lowbit.apply_recipe(trainer := trainer_for(*args, **options), recipe)
    return trainer


@pytest.mark.parametrize(("accumulation", "max_norm"), [(1, 0), (1, 1), (2, 1)])
@pytest.mark.filterwarnings("ignore:lowbit's offloading")
def test_offload_trains_int8_weights_and_resumes_exactly(accumulation, max_norm, tmp_path, caplog):
    options = {"gradient_accumulation_steps": accumulation, "max_grad_norm": max_norm}
    whole, resumed = (with_recipe("Offload", llama(seed), tmp_path / str(seed), **options) for seed in (0, 1))
    whole.train()
    resumed.train(str(tmp_path / "0/checkpoint-2"))
    assert_same(values_of(resumed.model), values_of(whole.model))
    assert whole.model.lm_head.weight.format == "int8"
    assert ("during backward" in caplog.text, ", on the host" in caplog.text) == (not max_norm, bool(max_norm))


def test_an_offloaded_nf4_weight_keeps_only_its_codes_on_the_device_and_the_same_bits(stepping_device):
    def trained(device, offload):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(lowbit.quantize(torch.randn(32, 256), "nf4").to(device))
        optimizer = lowbit.optim.AdamW4bit([weight], offload=offload)
        for _ in range(3):
            weight.grad = torch.randn(32, 256).to(device)
            optimizer.step()
        states = (access.operand_of(optimizer.state[weight][key]) for key in ("exp_avg", "exp_avg_sq"))
        return [buffer for packed in (access.operand_of(weight), *states) for buffer in packed.buffers]

    buffers = trained(stepping_device, True)
    assert sum(each.numel() * each.itemsize for each in buffers if not each.is_cpu) <= 0.6 * 32 * 256
    assert_same([each.cpu() for each in buffers], trained("cpu", False))


@pytest.mark.parametrize("granularity", [None, "parameter"])
def test_offload_steps_each_parameter_once_with_a_class_that_lowbit_does_not_know(granularity, tmp_path, recwarn):
    def moved(recipe):
        optimizer = transformers.Adafactor((model := llama()).parameters(), 1e-3, relative_step=False)
        if recipe and granularity:
            lowbit.quantize_optimizer_(optimizer, "4bit", granularity=granularity)
        trainer = trainer_for(model, tmp_path, {"optimizers": (optimizer, None)}, max_steps=1)
        if recipe:
            lowbit.apply_recipe(trainer, recipe)
        trainer.train()
        return (model.model.norm.weight - 1).abs().max().item()

    assert moved("offload") == pytest.approx(moved(None), rel=1e-3)
    assert any("stay on the device" in str(each.message) for each in recwarn) == (granularity is None)


def test_qlora_needs_the_scripts_own_adapter(tmp_path):
    with pytest.raises(ValueError, match="peft.get_peft_model"):
        with_recipe("qlora", llama(), tmp_path)
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    with_recipe("qlora", model, tmp_path).train()
    formats = {name: x.format for name, x in model.named_parameters() if isinstance(x, lowbit.QuantizedWeight)}
    assert (len(formats), {*formats.values()}) == (7, {"nf4"})


def test_auto_takes_the_safest_that_fits_and_a_resume_keeps_it(tmp_path, monkeypatch, caplog):
    needed = lowbit.plan(llama(), 2, 8, activation_checkpointing=False).needed_bytes
    monkeypatch.setattr(auto, "device_memory", lambda _: needed["smallest"])
    (whole := with_recipe("auto", llama(), tmp_path)).train()
    assert '"auto" chose "smallest"' in caplog.text
    monkeypatch.setattr(auto, "device_memory", lambda _: 1 << 40)
    (resumed := with_recipe("auto", llama(1), tmp_path / "again")).train(str(tmp_path / "checkpoint-2"))
    assert_same(values_of(resumed.model), values_of(whole.model))
    with_recipe("auto", llama(), tmp_path / "new").train()
    assert '"auto" chose "safest"' in caplog.text


def pairs(prompt="1 2"):
    return datasets.Dataset.from_list([{"prompt": prompt, "chosen": " " + TEXTS[0], "rejected": " " + TEXTS[20]}] * 2)


def trl_trainer(kind, folder, prompt="1 2"):
    parts = {"train_dataset": pairs(prompt), "processing_class": tokenizer()}
    if kind == "dpo":
        return trl.DPOTrainer(llama(), llama(), trl.DPOConfig(folder, max_length=None, **OPTIONS), **parts)
    args = trl.GRPOConfig(folder, num_generations=2, max_completion_length=9, **OPTIONS)
    return trl.GRPOTrainer(llama(), lambda completions, **_: [0.0] * len(completions), args, **parts)


@pytest.mark.parametrize("kind", ["dpo", "grpo"])
def test_auto_traces_a_model_whose_forward_trl_has_replaced(kind, tmp_path):
    assert auto.choose(trl_trainer(kind, tmp_path), None).name == "safest"


@pytest.mark.parametrize("kind", ["dpo", "grpo", "padded", "with notes", "text"])
def test_auto_plans_for_the_length_of_the_real_batches(kind, tmp_path):
    trainer = trl_trainer(kind, tmp_path, " ".join(["7"] * 2991)) if "po" in kind else trainer_for(llama(), tmp_path)
    data, collator = trainer.train_dataset, trainer.data_collator
    if kind == "padded":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer(), padding="max_length", max_length=3000)
    elif kind == "with notes":
        data = [{"input_ids": [1] * 5, "notes": "long " * 900}] * 20 + [{"input_ids": [1] * 3000, "notes": ""}]
    elif kind == "text":
        data, collator = [{"text": "7 " * 3000}], lambda rows: tokenizer()([rows[0]["text"]], return_tensors="pt")
    assert longest_sequence(trainer.args, data, collator, tokenizer()) == 3000


def test_auto_leaves_a_stream_unread_and_says_what_it_assumes(tmp_path):
    stream = iter([{"input_ids": [1]}])
    with pytest.warns(UserWarning, match="plans for 2,048 tokens"):
        longest_sequence(transformers.TrainingArguments(tmp_path, use_cpu=True), stream, None, None)
    assert list(stream) == [{"input_ids": [1]}]


def test_a_batch_that_ran_out_of_memory_in_backward_moves_no_weight(tmp_path):
    def run_out(_):
        raise RuntimeError("CUDA out of memory.")

    def watch(module, args, result):
        seen.append(values_of(trainer.model))
        if len(seen) == 2:
            result.register_hook(run_out)

    options = {"auto_find_batch_size": True, "max_grad_norm": 0, "max_steps": 2, "per_device_train_batch_size": 3}
    trainer, seen = with_recipe("smallest", llama(), tmp_path, **options), []
    trainer.model.model.embed_tokens.register_forward_hook(watch)
    trainer.train()
    assert_same(seen[2], seen[1])


@pytest.mark.parametrize("place", ["subclass", "class", "instance"])
@pytest.mark.parametrize("name", ["training_step", "_get_grad_norm", "backward"])
def test_a_batch_that_the_script_drops_moves_no_weight(name, place, tmp_path, monkeypatch):
    class Probe(transformers.TrainerCallback):
        def on_step_begin(self, *_, model, **__):
            self.before = values_of(model)

    trainer = with_recipe(
        "smallest", llama(), tmp_path, {"callbacks": [probe := Probe()]}, max_steps=3, max_grad_norm=0
    )
    owner = trainer.accelerator if name == "backward" else trainer
    if place == "subclass":
        owner.__class__ = type("Own", (type(owner),), {})
    original = getattr(owner := owner if place == "instance" else type(owner), name)

    @functools.wraps(original)
    def dropping(*args, **kwargs):
        result = original(*args, **kwargs)
        if trainer.state.global_step == 2:
            trainer.model.zero_grad()
        return result

    monkeypatch.setattr(owner, name, dropping)
    trainer.train()
    assert_same(values_of(trainer.model), probe.before)


def test_a_callbacks_own_backward_pass_moves_no_weight(tmp_path):
    class Probe(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model(tokens := torch.arange(8)[None], labels=tokens).loss.backward()
            model.zero_grad()

    trainers = [
        with_recipe("smallest", llama(), tmp_path, {"callbacks": each}, max_grad_norm=0) for each in ([Probe()], [])
    ]
    assert_same(*((each.train(), values_of(each.model))[1] for each in trainers))


@pytest.mark.parametrize(("format", "precomputes"), [("nf4", False), ("mxfp4", True), (None, False), (None, True)])
def test_dpo_starts_at_its_reference_whoever_quantized_the_policy(format, precomputes, tmp_path):
    llama(initializer_range=0.1).save_pretrained(tmp_path / "base")
    rows = [{"prompt": "1 2", "chosen": " " + " ".join(TEXTS[:9]), "rejected": " " + " ".join(TEXTS[20:29])}] * 2
    datasets.Dataset.from_list(rows).save_to_disk(tmp_path / "data")  # TRL caches beside it
    args = trl.DPOConfig(tmp_path / "run", precompute_ref_log_probs=precomputes, **OPTIONS)
    data, model = datasets.load_from_disk(tmp_path / "data"), lowbit.load_pretrained(tmp_path / "base", format)
    trainer = trl.DPOTrainer(model, args=args, train_dataset=data, processing_class=tokenizer())
    lowbit.apply_recipe(trainer, "smallest")
    trainer.train()
    first = trainer.state.log_history[0]
    assert (first["loss"], first["rewards/chosen"]) == pytest.approx((math.log(2), 0), abs=1e-4)


def dpo_rewards(model, reference, recipe, folder, peft_config=None, **options):
    parts = {"train_dataset": pairs(), "processing_class": tokenizer()}
    args = trl.DPOConfig(folder, learning_rate=1e-3, **OPTIONS | options)
    lowbit.apply_recipe(trainer := trl.DPOTrainer(model, reference, args, peft_config=peft_config, **parts), recipe)
    trainer.train()
    return [entry["rewards/chosen"] for entry in trainer.state.log_history[:-1]]


def test_a_reference_follows_a_policy_that_has_an_adapter(tmp_path):
    config = peft.LoraConfig(target_modules="all-linear")
    assert dpo_rewards(llama(), llama(), "qlora", tmp_path, config) == pytest.approx([0], abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*tie", "ignore:lowbit's offloading")
@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("qlora", {"use_dora": True}),
        ("offload", {"use_dora": True, "target_modules": ["embed_tokens"]}),
        ("qlora", {"modules_to_save": ["down_proj"]}),
        ("offload", {"modules_to_save": ["lm_head"]}),
        ("offload", {"trainable_token_indices": [1, 2]}),
    ],
)
def test_an_adapter_that_starts_from_the_bases_values_still_changes_nothing(recipe, options, tmp_path):
    config = peft.LoraConfig(**{"target_modules": ["q_proj", "up_proj"]} | options)
    model = llama(tie_word_embeddings="modules_to_save" in options)
    assert dpo_rewards(model, None, recipe, tmp_path, config) == pytest.approx([0], abs=1e-6)


@pytest.mark.parametrize("format", ["nf4", "int4", "nvfp4", "q4_0"])
def test_a_reference_that_copies_the_policy_after_each_step_equals_it(format, tmp_path):
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0, "max_steps": 4}
    rewards = dpo_rewards(lowbit.quantize_(llama(), format), llama(), "smallest", tmp_path, **options)
    assert rewards == pytest.approx([0] * 4, abs=1e-6)


@pytest.mark.parametrize("format", [None, "nf4", "int4", "q4_0"])
def test_a_synced_reference_is_the_mix_that_trl_defines(format, tmp_path):
    model, reference = (lowbit.quantize_(llama(), format) if format else llama() for _ in range(2))
    start = values_of(reference)
    options = {"sync_ref_model": True, "ref_model_sync_steps": 8, "ref_model_mixup_alpha": 0.25, "max_steps": 8}
    dpo_rewards(model, reference, "balanced", tmp_path, **options)
    assert relative_error(values_of(reference) - start, 0.25 * (values_of(model) - start)) < 0.05


def test_weights_that_another_library_has_packed_are_refused(tmp_path):
    lowbit.export_pretrained(lowbit.quantize_(llama(), "int4"), folder := tmp_path / "base", "compressed-tensors")
    with pytest.raises(ValueError, match="would not train. Load it with model = lowbit.load_pretrained"):
        dpo_rewards(str(folder), None, "offload", tmp_path)
    with pytest.raises(ValueError, match="cannot follow it"):
        dpo_rewards(llama(), load(folder), "smallest", tmp_path, sync_ref_model=True)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("format", "converted"), [("int4", None), ("int4", "nf4"), ("nf4", None)])
def test_the_reference_that_trl_loads_from_a_published_folder_equals_the_policy(format, converted, tmp_path):
    layout = "bitsandbytes" if format == "nf4" else "compressed-tensors"
    lowbit.export_pretrained(lowbit.quantize_(llama(initializer_range=0.1), format), tmp_path / "base", layout)
    options = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 1.0, "max_steps": 2}
    policy = lowbit.load_pretrained(tmp_path / "base", converted)
    assert dpo_rewards(policy, None, "balanced", tmp_path, **options) == pytest.approx([0, 0], abs=1e-6)


def test_a_packed_reference_keeps_its_own_values_when_the_policy_has_changed(tmp_path):
    lowbit.export_pretrained(lowbit.quantize_(llama(), "int4"), folder := tmp_path / "base", "compressed-tensors")
    policy, reference, tokens = lowbit.load_pretrained(folder), load(folder), torch.arange(8)[None]
    expected = policy(tokens).logits
    policy.load_state_dict(llama(1).state_dict())
    dpo_rewards(policy, reference, "balanced", tmp_path)
    torch.testing.assert_close(reference(tokens).logits, expected)


@pytest.mark.filterwarnings("ignore:lowbit has no fast fp8")
def test_a_reference_gets_the_policys_products_and_keeps_another_librarys_codes():
    policy, reference, tokens = lowbit.quantize_(llama(), "fp8", matmul="fp8"), llama(), torch.arange(8)[None]
    quantize_like_(reference, policy)
    assert_same(reference(tokens).logits, policy(tokens).logits)
    quantize_like_(packed := llama().to(torch.float8_e4m3fn), policy)
    assert {type(each) for each in packed.parameters()} == {torch.nn.Parameter}


def test_log_probabilities_follow_a_policy_that_the_script_quantizes_late(tmp_path):
    llama(initializer_range=0.1).save_pretrained(tmp_path / "base")
    args = trl.DPOConfig(tmp_path, precompute_ref_log_probs=True, **OPTIONS)
    trainer = trl.DPOTrainer(load(tmp_path / "base"), args=args, train_dataset=pairs(), processing_class=tokenizer())
    lowbit.quantize_(trainer.model, "nf4")
    lowbit.apply_recipe(trainer, "balanced")
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)


def test_nested_schedulers_still_set_the_rate_of_an_optimizer_that_was_replaced(tmp_path):
    class Rates(transformers.TrainerCallback):
        def on_step_begin(self, *_, optimizer, **__):
            rates.append(optimizer.param_groups[0]["lr"])

    optimizer = pytest.importorskip("bitsandbytes").optim.AdamW8bit((model := llama()).parameters(), 1e-3)
    kinds, rates = torch.optim.lr_scheduler, []
    parts = [kinds.LinearLR(optimizer, 0.5, total_iters=2), kinds.ExponentialLR(optimizer, 0.5)]
    given = {"optimizers": (optimizer, kinds.SequentialLR(optimizer, parts, [2])), "callbacks": [Rates()]}
    with_recipe("balanced", model, tmp_path, given, max_steps=4).train()
    assert rates == pytest.approx([5e-4, 7.5e-4, 1e-3, 5e-4])
    assert len(optimizer.state_dict()["state"]) == len(list(model.parameters()))


def test_grpo_starts_at_its_reference_and_learns(tmp_path):
    def reward(completions, **_):
        return [float(sum(int(word) < 31 for word in text.split() if word.isdigit())) for text in completions]

    llama().save_pretrained(tmp_path / "base")
    sizes = {"per_device_train_batch_size": 16, "num_generations": 16, "max_completion_length": 6}
    args = trl.GRPOConfig(tmp_path / "run", beta=0.01, learning_rate=3e-3, **sizes, **OPTIONS | {"max_steps": 12})
    data, model = datasets.Dataset.from_dict({"prompt": ["1 2"] * 12}), lowbit.load_pretrained(tmp_path / "base", "nf4")
    trainer = trl.GRPOTrainer(model, reward, args, train_dataset=data, processing_class=tokenizer())
    lowbit.apply_recipe(trainer, "smallest")
    trainer.train()
    first, *_, last, _ = trainer.state.log_history
    assert first["kl"] == pytest.approx(0, abs=1e-8)
    assert last["reward"] > first["reward"] + 1


@pytest.mark.filterwarnings("ignore:lowbit's offloading")
def test_vllm_gets_plain_served_values(tmp_path):
    trainer = trainer_for(model := llama(), tmp_path)
    trainer.vllm_generation = types.SimpleNamespace(_iter_model_params=lambda: model.state_dict().items())
    lowbit.apply_recipe(trainer, "offload")
    trainer.train()
    sent = dict(trainer.vllm_generation._iter_model_params())
    assert {type(each) for each in sent.values()} == {torch.Tensor}
    assert_same(sent["lm_head.weight"], model.lm_head.weight.dequantize())
