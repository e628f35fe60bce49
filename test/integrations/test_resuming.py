"""Without a recipe, the Trainer and accelerate resume the formats whose scales plain values do not give back."""

import accelerate
import pytest
from helpers import assert_same, exact, run_python, train
from pretrained_models import load, logits, new_model, published, trainer_for
from safetensors.torch import load_file, save_file
from torch import nn

import lowbit
from lowbit.integrations.transformers import LowbitConfig
from lowbit.optim import AdamW8bit
from lowbit.pretrained import resuming

MASTERS = {"master_weight_bits": 32}
CASES = [
    ("nvfp4", {}, {}),
    ("int4", {}, {}),
    ("int4", {"preserve_init": True}, MASTERS),
    ("int8", {"block_size": "row"}, {}),
]


class Wrapper(nn.Module):
    """The Trainer saves this one without `save_pretrained`."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


def run(model, folder, resume=None, options=(), **arguments):
    trainer = trainer_for(model, folder, (AdamW8bit, {"lr": 1e-2, **dict(options)}), **arguments)
    trainer.eval_dataset = trainer.train_dataset
    trainer.train(resume and str(resume))
    return trainer


def weights(model):
    """The codes, scales and residuals, and the exact values."""
    return dict(model.state_dict()), [exact(param) for param in model.parameters()]


def int4(seed=0):
    return lowbit.quantize_(new_model(seed=seed), "int4")


@pytest.mark.parametrize(("format", "settings", "options"), CASES, ids=str)
def test_a_trainer_resumes_exactly(format, settings, options, tmp_path):
    whole, resumed = (lowbit.quantize_(new_model(seed=seed), format, **settings) for seed in range(2))
    run(whole, tmp_path / "whole", options=options)
    run(resumed, tmp_path / "resumed", tmp_path / "whole/checkpoint-3", options)
    assert_same(weights(resumed), weights(whole))


@pytest.mark.parametrize("origin", ["converted", "packed"])
def test_a_trainer_resumes_a_module_of_the_users_own(origin, tmp_path):
    def make():
        return Wrapper(int4() if origin == "converted" else load(published(tmp_path), LowbitConfig("int4")))

    whole = run(make(), tmp_path / "whole").model
    assert_same(weights(run(make(), tmp_path / "resumed", tmp_path / "whole/checkpoint-3").model), weights(whole))


def test_the_best_model_is_the_one_that_was_evaluated(tmp_path):
    trainer = trainer_for(int4(), tmp_path, (AdamW8bit, {"lr": 1e-2}), metric_for_best_model="loss")
    trainer.eval_dataset, arguments = trainer.train_dataset, trainer.args
    arguments.eval_strategy, arguments.eval_steps = "steps", 3
    arguments.load_best_model_at_end = arguments.greater_is_better = True
    trainer.train()
    assert trainer.state.best_global_step < trainer.state.global_step
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric


def test_a_checkpoint_stays_a_plain_model_and_a_final_save_has_nothing_beside_it(tmp_path):
    trainer = run(int4(), tmp_path)
    assert_same(load(tmp_path / "checkpoint-8").state_dict(), lowbit.full_precision_state_dict(trainer.model))
    trainer.save_model(str(tmp_path / "final"))
    assert not (tmp_path / "final/lowbit").exists()


@pytest.mark.parametrize("kind", ["int8", "frozen", "packed", "plain"])
def test_nothing_is_written_where_the_trainers_own_files_are_exact(kind, tmp_path):
    run(int4(), tmp_path)  # and what an earlier run left is removed
    model = load(published(tmp_path), LowbitConfig("int4")) if kind == "packed" else new_model()
    if kind in ("int8", "frozen"):
        lowbit.quantize_(model, "int8" if kind == "int8" else "int4").model.layers.requires_grad_(kind == "int8")
    trainer = trainer_for(model, tmp_path)
    trainer.save_model(str(tmp_path / "checkpoint-3"), _internal_call=True)
    assert list((tmp_path / "checkpoint-3/lowbit").iterdir()) == []


def test_weights_that_another_program_has_replaced_are_the_ones_that_load(tmp_path):
    run(int4(), tmp_path)
    other, file = int4(seed=1), tmp_path / "checkpoint-8/model.safetensors"
    save_file(lowbit.full_precision_state_dict(other), file, {"format": "pt"})
    assert_same(logits(run(int4(seed=1), tmp_path, file.parent).model), logits(other))


def test_a_plain_model_resumes_from_the_masters(tmp_path):
    run(lowbit.quantize_(new_model(), "int4", preserve_init=True), tmp_path, options=MASTERS)
    trainer = trainer_for(new_model(), tmp_path)
    trainer._load_from_checkpoint(str(tmp_path / "checkpoint-8"))
    assert_same(dict(trainer.model.state_dict()), load_file(tmp_path / "checkpoint-8/model.safetensors"))


@pytest.mark.parametrize("is_safe", [True, False])
@pytest.mark.parametrize(("format", "settings", "options"), CASES, ids=str)
def test_accelerate_resumes_exactly(format, settings, options, is_safe, tmp_path):
    def prepared(seed):
        naming = accelerate.utils.ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
        accelerator = accelerate.Accelerator(cpu=True, project_config=naming)
        models = [
            nn.Linear(8, 8),
            *(lowbit.quantize_(new_model("tied", seed=seed + n), format, **settings) for n in (0, 1)),
        ]
        optimizer = AdamW8bit(nn.ModuleList(models).parameters(), lr=1e-2, **options)
        accelerator.prepare(*models, optimizer)
        return accelerator, nn.ModuleList(models), optimizer

    accelerator, whole, optimizer = prepared(0)
    train(optimizer, 3)
    accelerator.save_state(safe_serialization=is_safe)
    train(optimizer, 3, 3)
    accelerator, resumed, optimizer = prepared(2)
    accelerator.load_state()
    train(optimizer, 3, 3)
    assert_same(weights(resumed), weights(whole))


def test_the_libraries_may_be_imported_after_quantize_and_it_imports_neither(tmp_path):
    code = """
        import sys, torch, lowbit
        model = lowbit.quantize_(torch.nn.Linear(256, 64), "int4")
        assert not {"accelerate", "transformers"} & sys.modules.keys()
        import accelerate, transformers
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model)
        accelerator.save_state("state")
        trainer = transformers.Trainer(model, transformers.TrainingArguments("run", use_cpu=True))
        trainer.save_model("checkpoint", _internal_call=True)
    """
    run_python(code, cwd=tmp_path)
    assert {path.parts[-3] for path in tmp_path.glob("*/lowbit/weights.safetensors")} == {"state", "checkpoint"}


def test_a_release_that_lacks_a_function_is_named():
    with pytest.warns(UserWarning, match="lowbit expects Trainer.save_model"):
        resuming._wrap(type("Trainer", (), {}), "save_model", print)
