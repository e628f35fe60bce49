"""Scenarios with recipes in a Trainer on several ranks, and with the diagnosis of a sharded model."""

import contextlib
import dataclasses

import pytest
import torch
import torch.distributed as dist
from distributed.common import assert_equal_on_all_ranks, build, line, push, scenario
from distributed.wrappers import as_if_fsdp2
from helpers import assert_same

import lowbit


@scenario(["ddp", "FULL_STATE_DICT", "SHARDED_STATE_DICT"], ["plain", "published"], worlds=[2])
def a_recipe_resumes_and_saves(path, kind, origin):
    pytest.importorskip("datasets"), pytest.importorskip("compressed_tensors")
    import transformers
    from tiny_trainer import llama, trainer_for

    lowbit.export_pretrained(lowbit.quantize_(llama(dtype=torch.bfloat16), "int4"), path / "in", "compressed-tensors")

    def run(name, resume=None, **options):
        model = llama(dtype=torch.bfloat16) if origin == "plain" else lowbit.load_pretrained(path / "in")
        trainer = trainer_for(model, path / name, lr_scheduler_type="constant", ddp_backend="gloo", **options)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.is_fsdp_enabled = kind != "ddp"
        with contextlib.ExitStack() as stack:
            if trainer.is_fsdp_enabled:
                stack.enter_context(
                    as_if_fsdp2(trainer.accelerator, "", "transformer_based_wrap", state_dict_type=kind)
                )
            lowbit.apply_recipe(trainer, "smallest")
            trainer.train(resume)
            trainer.save_model(str(path / name / "final"))
        dist.barrier()
        return model

    model = run("whole")
    whole = lowbit.full_precision_state_dict(model)
    assert_equal_on_all_ranks(whole)
    assert_same(lowbit.full_precision_state_dict(run("resumed", str(path / "whole/checkpoint-2"))), whole)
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
