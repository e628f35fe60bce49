"""The Trainer and accelerate resume exactly where their own files are not enough."""

import zlib

import accelerate
import pytest
import torch
from helpers import assert_same, exact, run_python, train
from pretrained_models import load, new_model, published, trainer_for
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


@pytest.mark.parametrize("options", [{}, MASTERS], ids=str)
def test_the_best_model_is_the_one_that_was_evaluated(options, tmp_path):
    model = lowbit.quantize_(new_model(), "int4", preserve_init=bool(options))
    trainer = trainer_for(model, tmp_path, (AdamW8bit, {"lr": 1e-2, **options}), metric_for_best_model="loss")
    trainer.eval_dataset, arguments = trainer.train_dataset, trainer.args
    arguments.eval_strategy, arguments.eval_steps = "steps", 3
    arguments.load_best_model_at_end = arguments.greater_is_better = True
    trainer.train()
    assert trainer.state.best_global_step < trainer.state.global_step
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    saved = load_file(f"{trainer.state.best_model_checkpoint}/model.safetensors")
    assert_same(lowbit.full_precision_state_dict(model), saved)


def test_a_checkpoint_stays_a_plain_model_and_a_final_save_has_nothing_beside_it(tmp_path):
    trainer = run(int4(), tmp_path)
    assert_same(load(tmp_path / "checkpoint-8").state_dict(), lowbit.full_precision_state_dict(trainer.model))
    name, packed = "model.layers.0.mlp.up_proj.weight", load_file(tmp_path / "checkpoint-8/lowbit/packed_0.safetensors")
    assert packed[f"{name}.crc32"] == zlib.crc32(load_file(tmp_path / "checkpoint-8/model.safetensors")[name].numpy())
    trainer.save_model(str(tmp_path / "final"))
    assert not (tmp_path / "final/lowbit").exists()


@pytest.mark.parametrize("kind", ["int8", "frozen", "packed", "plain"])
def test_nothing_is_written_where_the_trainers_own_files_are_exact(kind, tmp_path):
    model = load(published(tmp_path), LowbitConfig("int4")) if kind == "packed" else new_model()
    if kind in ("int8", "frozen"):
        lowbit.quantize_(model, "int8" if kind == "int8" else "int4").model.layers.requires_grad_(kind == "int8")
    trainer = trainer_for(model, tmp_path)
    trainer.save_model(str(tmp_path / "checkpoint-3"), _internal_call=True)
    assert not (tmp_path / "checkpoint-3/lowbit").exists()


def test_edits_to_a_checkpoint_load_and_the_other_weights_stay_exact(tmp_path):
    whole, file = run(int4(), tmp_path).model, tmp_path / "checkpoint-8/model.safetensors"
    state, edited = {key: x.clone() for key, x in load_file(file).items()}, "model.layers.0.mlp.up_proj.weight"
    state[edited][5], state["model.norm.weight"][3] = 0, 7
    save_file(state, file, {"format": "pt"})
    save_file({"other": torch.ones(4)}, file.with_name("average.safetensors"))
    resumed = run(int4(seed=1), tmp_path, file.parent).model
    assert (exact(resumed.get_parameter(edited))[5].any(), resumed.model.norm.weight[3]) == (False, 7)
    assert_same(*(weights(model.model.layers[0].self_attn) for model in (resumed, whole)))


@pytest.mark.parametrize("quantized", ["model.layers", "model.layers.0.mlp"])
def test_the_masters_load_without_their_optimizer_into_any_layer(quantized, tmp_path):
    run(lowbit.quantize_(new_model(), "int4", preserve_init=True), tmp_path, options=MASTERS)
    model = new_model()
    lowbit.quantize_(model.get_submodule(quantized), "int4")
    trainer_for(model, tmp_path)._load_from_checkpoint(str(tmp_path / "checkpoint-8"))
    assert_same(lowbit.full_precision_state_dict(model), load_file(tmp_path / "checkpoint-8/model.safetensors"))


@pytest.mark.parametrize("origin", ["int8", "int4", "packed", "balanced", "smallest"])
def test_a_model_that_transformers_saves_under_other_names_resumes(origin, tmp_path):
    def trained(folder, resume=None):
        model = load(published(tmp_path, "mixtral"), LowbitConfig("int4") if origin == "packed" else None)
        model = lowbit.quantize_(model, origin) if origin.startswith("int") else model
        trainer = trainer_for(model, tmp_path / folder, (AdamW8bit, {"lr": 1e-2}))
        if origin in ("balanced", "smallest"):
            lowbit.apply_recipe(trainer, origin)
        trainer.train(resume)
        return weights(model)

    whole = trained("whole")
    save_file({"other": torch.ones(4)}, tmp_path / "whole/checkpoint-3/average.safetensors")  # as a callback might
    assert_same(trained("resumed", str(tmp_path / "whole/checkpoint-3")), whole)


def test_a_scripts_own_hooks_in_accelerate_resume_exactly(tmp_path):
    def save(models, states, folder):
        states.pop(), models[0].save_pretrained(f"{folder}/own")

    def prepared(seed):
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(lambda x, at: x.pop().load_state_dict(load(f"{at}/own").state_dict()))
        return accelerator, accelerator.prepare(int4(seed))

    (saver, whole), (loader, resumed) = prepared(0), prepared(1)
    train(AdamW8bit(whole.parameters(), lr=1e-2), 3)
    saver.save_state(tmp_path), loader.load_state(tmp_path)
    assert_same(weights(resumed), weights(whole))


@pytest.mark.parametrize(("format", "settings", "options"), CASES, ids=str)
def test_accelerate_resumes_exactly(format, settings, options, tmp_path):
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
    accelerator.save_state()
    train(optimizer, 3, 3)
    accelerator, resumed, optimizer = prepared(2)
    accelerator.load_state()
    train(optimizer, 3, 3)
    assert_same(weights(resumed), weights(whole))


@pytest.mark.parametrize(
    "source", ['lowbit.quantize_(torch.nn.Linear(256, 64), "int4")', 'torch.load("whole", weights_only=False)']
)
def test_the_libraries_may_be_imported_after_the_model_is_made_or_unpickled(source, tmp_path):
    torch.save(lowbit.quantize_(nn.Linear(256, 64), "int4"), tmp_path / "whole")
    code = f"""
        import sys, torch, lowbit
        model = {source}
        assert "accelerate" not in sys.modules and "transformers" not in sys.modules
        import accelerate, transformers
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model)
        accelerator.save_state("state")
        trainer = transformers.Trainer(model, transformers.TrainingArguments("run", use_cpu=True))
        trainer.save_model("checkpoint", _internal_call=True)
    """
    run_python(code, cwd=tmp_path)
    assert {path.parts[-3] for path in tmp_path.glob("*/lowbit/packed_0.safetensors")} == {"state", "checkpoint"}


def test_a_release_that_lacks_a_function_is_named():
    with pytest.warns(UserWarning, match="lowbit expects Trainer.save_model"):
        resuming._wrap(type("Trainer", (), {}), "save_model", print)
