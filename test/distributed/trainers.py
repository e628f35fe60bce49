"""Scenarios with recipes in a Trainer on several ranks, and with the diagnosis of a sharded model."""

import contextlib
import dataclasses
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.common import assert_equal_on_all_ranks, build, line, push, scenario
from distributed.communication import whole
from distributed.wrappers import as_if_fsdp2
from helpers import assert_same, relative_error
from torch.distributed.fsdp import fully_shard

import lowbit
from lowbit import notices
from lowbit.conversion import quantize_like_


def train(folder, kind, model, resume=None, recipe="smallest", callbacks=(), parts=(), **options):
    import transformers
    from tiny_trainer import trainer_for

    parts = {"callbacks": list(callbacks), **dict(parts)}
    trainer = trainer_for(model, folder, parts, lr_scheduler_type="constant", ddp_backend="gloo", **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.is_fsdp_enabled = kind != "ddp"
    with contextlib.ExitStack() as stack:
        if trainer.is_fsdp_enabled:
            stack.enter_context(as_if_fsdp2(trainer.accelerator, "", "transformer_based_wrap", state_dict_type=kind))
        if recipe:
            lowbit.apply_recipe(trainer, recipe)
        trainer.train(resume)
        trainer.save_model(str(folder / "final"))
    dist.barrier()
    return trainer


KINDS = ["ddp", "FULL_STATE_DICT", "SHARDED_STATE_DICT"]


@scenario(KINDS, ["smallest", "safest"])
def a_recipe_resumes_on_another_number_of_ranks(path, kind, recipe):
    """The launcher runs two ranks and then three, in the same folder."""
    pytest.importorskip("datasets")
    import transformers
    from tiny_trainer import llama

    class Snapshot(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, optimizer, **_):
            if state.global_step == 2:
                moments = [whole(optimizer.state[param]["exp_avg"]) for param in model.parameters()]
                self.taken = lowbit.full_precision_state_dict(model, optimizer), moments

    shared, snapshot, world = path.parent.parent / path.name, Snapshot(), dist.get_world_size()
    resume = str(shared / "2/checkpoint-2") if world == 3 else None
    trainer = train(shared / str(world), kind, llama(world, torch.bfloat16), resume, recipe, [snapshot], max_steps=4)
    assert trainer.state.global_step == 4
    if world == 3:
        assert_same(snapshot.taken, torch.load(shared / "snapshot.pt", weights_only=True))
    elif dist.get_rank() == 0:
        torch.save(snapshot.taken, shared / "snapshot.pt")


@scenario(["ddp", "SHARDED_STATE_DICT"], worlds=[2])
def a_callback_sends_8_bits_and_ddp_hears_what_fsdp2_would_save(path, kind):
    pytest.importorskip("datasets")
    from tiny_trainer import llama

    from lowbit.integrations.transformers import LowbitCallback

    notices.forget_warnings()
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as sent,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        trainer = train(path, kind, llama(dtype=torch.bfloat16), callbacks=[LowbitCallback(communicate=True)])
    assert sent.call_count >= 2 * 6
    assert trainer.state.log_history[-2]["loss"] < trainer.state.log_history[0]["loss"]
    advice = [each for each in caught if "under FSDP2. To switch" in str(each.message)]
    assert len(advice) == (kind == "ddp" and dist.get_rank() == 0)


@scenario(KINDS[1:], worlds=[2])
def a_recipe_takes_a_model_that_was_loaded_in_shards(path, kind):
    check_resuming_and_saving(path, kind, "shards")


@scenario(KINDS, ["plain", "published"], worlds=[2])
def a_recipe_resumes_and_saves(path, kind, origin):
    check_resuming_and_saving(path, kind, origin)


@scenario(KINDS, worlds=[2])
def a_published_format_resumes_without_a_recipe(path, kind):
    pytest.importorskip("datasets")
    from tiny_trainer import llama

    def run(name, resume=None):
        model, cls = lowbit.quantize_(llama(), "int4"), lowbit.optim.AdamW8bit
        parts = {"optimizer_cls_and_kwargs": (cls, {"lr": 1e-2})}
        return lowbit.full_precision_state_dict(
            train(path / name, kind, model, resume, None, parts=parts, max_steps=4).model
        )

    final = run("whole")
    assert_same(run("resumed", str(path / "whole/checkpoint-2")), final)


@scenario(worlds=[2])
def ranks_that_differ_make_one_choice_which_counts_ddps_gradients(path):
    pytest.importorskip("datasets")
    from tiny_trainer import llama, trainer_for

    from lowbit.integrations.transformers import auto

    alone = lowbit.plan(llama(), 2, 8, activation_checkpointing=False)
    memory = 1 << 40 if dist.get_rank() else alone.needed_bytes["safest"]
    with mock.patch.object(auto, "device_memory", return_value=memory), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert auto.choose(trainer_for(llama(), path, ddp_backend="gloo"), None).name != "safest"


@scenario(worlds=[2])
def a_sharded_reference_takes_the_policys_values(_):
    pytest.importorskip("datasets")
    from tiny_trainer import llama

    policy, reference, tokens = lowbit.quantize_(llama(), "nf4"), llama(), torch.arange(8)[None]
    fully_shard(reference, mesh=line())
    assert quantize_like_(reference, policy)
    torch.testing.assert_close(reference(tokens).logits, expected := policy(tokens).logits.detach())
    reference.reshard()
    quantize_like_(reference, fully_shard(policy, mesh=line()))
    torch.testing.assert_close(reference(tokens).logits, expected)


@scenario(worlds=[2])
def an_adapter_is_saved_with_sharded_state_dicts(path):
    peft = pytest.importorskip("peft")
    from tiny_trainer import llama

    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["up_proj"]))
    trained = lowbit.full_precision_state_dict(train(path, "SHARDED_STATE_DICT", model, recipe="qlora").model)
    if dist.get_rank() == 0:
        saved = peft.PeftModel.from_pretrained(llama(), path / "final").state_dict()
        assert_same(*({key: each[key] for key in saved if "lora" in key} for each in (saved, trained)))


@scenario(["copy_", "load_state_dict"], worlds=[2])
def an_average_of_uneven_shards_follows_the_model(_, way):
    def sharded(seed):
        torch.manual_seed(seed)
        layer = lowbit.quantize_(torch.nn.Linear(256, 65, bias=False).bfloat16(), "int8").requires_grad_(False)
        return fully_shard(layer, mesh=line())

    average, model = sharded(0), sharded(1)
    start, target = (lowbit.full_precision_state_dict(each)["weight"] for each in (average, model))
    if way == "copy_":
        average.weight.copy_(0.999 * average.weight + 0.001 * model.weight)
    else:
        average.load_state_dict(
            {key: 0.999 * x + 0.001 * model.state_dict()[key] for key, x in average.state_dict().items()}
        )
    moved = lowbit.full_precision_state_dict(average)["weight"] - start
    assert relative_error(moved, 0.001 * (target - start)) < 0.01


@scenario(worlds=[2])
def the_last_checkpoint_can_be_the_best_with_sharded_state_dicts(path):
    pytest.importorskip("datasets")
    from tiny_trainer import llama

    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 4}
    trainer = train(path, "SHARDED_STATE_DICT", llama(), recipe="balanced", **best)
    assert trainer.state.best_model_checkpoint == str(path / "checkpoint-4")


@scenario(worlds=[2])
def a_model_that_differs_from_its_config_is_saved(path):
    pytest.importorskip("datasets")
    from safetensors.torch import load_file
    from tiny_trainer import llama

    model = llama()
    model.value_head = torch.nn.Linear(8, 2).requires_grad_(False)
    train(path, "FULL_STATE_DICT", model, max_steps=2)
    assert "value_head.weight" in load_file(path / "final/model.safetensors")


def check_resuming_and_saving(path, kind, origin):
    pytest.importorskip("datasets"), pytest.importorskip("compressed_tensors")
    from tiny_trainer import llama

    lowbit.export_pretrained(lowbit.quantize_(llama(dtype=torch.bfloat16), "int4"), path / "in", "compressed-tensors")

    def run(name, resume=None, **options):
        mesh = line() if origin == "shards" else None
        model = llama(dtype=torch.bfloat16) if origin == "plain" else lowbit.load_pretrained(path / "in", mesh=mesh)
        return train(path / name, kind, model, resume, **options).model

    model = run("whole")
    final = lowbit.full_precision_state_dict(model)
    assert_equal_on_all_ranks(final)
    assert_same(lowbit.full_precision_state_dict(run("resumed", str(path / "whole/checkpoint-2"))), final)
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
    best = run("best", metric_for_best_model="loss", **best)
    assert_same(*map(lowbit.full_precision_state_dict, (best, run("short", max_steps=2))))
    tokens = torch.arange(8)[None]
    served = lowbit.load_pretrained(path / "whole/final")  # compressed-tensors' own loader fails on CPU ranks
    assert "lowbit" not in (path / "whole/final/config.json").read_text()
    assert_same(served(tokens).logits, model.eval()(tokens).logits)


@scenario(["int12", "bf16+32"], worlds=[3])
def a_diagnosis_covers_all_shards(_, recipe):
    sharded, single = (push(*build(recipe, mesh), 3) for mesh in (line(), None))
    ours, theirs = (lowbit.diagnose(*run).findings["second.weight"] for run in (sharded, single))
    numbers = [[x for x in dataclasses.astuple(each) if isinstance(x, int | float)] for each in (ours, theirs)]
    assert numbers[0] == pytest.approx(numbers[1], rel=0.05)
    if dist.get_rank() == 2:
        sharded[0].second.bias.to_local().detach()[0] = torch.nan
    assert list(lowbit.diagnose(*sharded).problems) == ["second.bias"]
