"""`lowbit run`, on scripts that know nothing of lowbit."""

import json
import os
import signal
import subprocess
import sys
import sysconfig

import pytest
from helpers import ROOT

RUN = [sys.executable, "-m", "lowbit", "run", "--recipe", "smallest"]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "test")])}
TRAIN = """
import os
from tiny_trainer import llama, trainer_for

trainer = trainer_for(llama(), "out", max_steps=2)
trainer.train()
print(f"rank {os.environ.get('RANK')} trained in {trainer.model.lm_head.weight.format}\\n", end="")
"""


def run(folder, code, *words, launcher=RUN, environment=ENVIRONMENT):
    (folder / "my script.py").write_text(code)
    command = [*launcher, *(words or ["my script.py"])]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def test_the_script_sees_what_python_would_show_it_and_its_status_passes_through(tmp_path):
    (tmp_path / "inner").mkdir()
    seen = "[__name__, __file__, sys.argv, sys.path, 'torch' in sys.modules]"
    code = f"import json, sys; print(json.dumps({seen})); sys.exit(7)"
    (tmp_path / "inner/show.py").write_text(code)
    arguments = ["--recipe", "a b", "-m", "$HOME;", "--", "-h", ""]
    for program in (["inner/show.py"], ["-m", "inner.show"]):
        ours, python = (run(tmp_path, "", *program, *arguments, launcher=x) for x in (RUN, [sys.executable]))
        assert (ours.returncode, json.loads(ours.stdout), ours.stderr) == (7, json.loads(python.stdout), "")


def test_a_script_without_a_trainer_fails_and_says_why(tmp_path):
    result = run(tmp_path, "print('done')")
    assert (result.returncode, result.stdout) == (1, "done\n")
    assert "the recipe was never applied" in result.stderr
    failed = run(tmp_path, "raise KeyError('own')")
    assert (failed.returncode, failed.stderr.splitlines()[-1]) == (1, "KeyError: 'own'")


@pytest.mark.parametrize(
    "words", [["absent.py"], ["-m", "absent"], ["-m", "json.absent"], ["-m", "this.x"], ["-m", "email"], ["python"]]
)
def test_a_missing_program_is_named(words, tmp_path):
    result = run(tmp_path, "", *words)
    assert result.returncode == 2
    assert f"named {words[-1]!r}" in result.stderr


def test_signals_reach_the_script(tmp_path):
    code = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(99)"
    (tmp_path / "wait.py").write_text(code)
    with subprocess.Popen([*RUN, "wait.py"], cwd=tmp_path, env=ENVIRONMENT, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 9


def test_a_child_that_outlives_the_script_counts(tmp_path):
    code = """if True:
        import multiprocessing, os, pathlib, time
        def train():
            time.sleep(1)
            pathlib.Path(os.environ["LOWBIT_RUN_MARK"]).touch()
        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=train).start()
    """
    assert (result := run(tmp_path, code)).returncode == 0, result.stderr


def test_a_child_process_gets_the_recipe_and_keeps_its_own_sitecustomize(tmp_path):
    pytest.importorskip("datasets")
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.CUSTOM = True")
    (tmp_path / "child.py").write_text("import sys; assert CUSTOM and 'torch' not in sys.modules" + TRAIN)
    environment = ENVIRONMENT | {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}{os.pathsep}{tmp_path}"}
    code = "import subprocess, sys; subprocess.run([sys.executable, 'child.py'], check=True)"
    result = run(tmp_path, code, environment=environment)
    assert (result.returncode, "trained in int12" in result.stdout) == (0, True), result.stderr
    assert 'lowbit applied the recipe "smallest"' in result.stderr


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        (["torch.distributed.run", "--standalone", "--nproc-per-node", "2"], ["0", "1"]),
        (["accelerate.commands.launch", "--cpu", "--num_processes", "1"], ["None"]),
    ],
    ids=["torchrun", "accelerate"],
)
def test_under_other_launchers(launcher, ranks, tmp_path):
    pytest.importorskip("datasets")
    result = run(tmp_path, TRAIN, launcher=[sys.executable, "-m", *launcher, *RUN[1:]])
    assert result.returncode == 0, result.stderr
    assert all(f"rank {rank} trained in int12" in result.stdout for rank in ranks)
    assert (tmp_path / "out/checkpoint-2/lowbit/weights.safetensors").exists()


def test_under_auto_no_model_reaches_the_device_plain_and_a_resume_keeps_the_choice(tmp_path):
    pytest.importorskip("trl")
    code = """if True:
        import datasets, pytest, torch, transformers, trl
        from tiny_trainer import llama, tokenizer
        import lowbit
        from lowbit.integrations.transformers import auto

        def trainer(fitting, **options):
            needed = lowbit.plan(llama(), 2, 5, trainer="dpo").needed_bytes
            auto.device_memory = lambda _: needed[fitting]
            rows = datasets.Dataset.from_list([{"prompt": "1 2", "chosen": " 3 4", "rejected": " 5 6"}] * 4)
            options |= {"max_steps": 2, "save_steps": 1, "max_length": 5, "per_device_train_batch_size": 2}
            args = trl.DPOConfig("out", use_cpu=True, bf16=False, report_to=[], **options)
            return trl.DPOTrainer(llama(), llama(), args, train_dataset=rows, processing_class=tokenizer())

        def to(model, *args, original=transformers.PreTrainedModel.to):
            if not model.device.type == "meta":
                moved.add(getattr(model.lm_head.weight, "format", "plain"))
            return original(model, *args)

        moved, transformers.PreTrainedModel.to = set(), to
        trainer("smallest").train()
        assert moved == {"int12"}, moved
        with pytest.raises(ValueError, match="run with --recipe smallest"):
            trainer("offload").train("out/checkpoint-1")
        for resumed in (trainer("safest"), trainer("offload", resume_from_checkpoint="out/checkpoint-1")):
            resumed.train("out/checkpoint-1")
            assert resumed.model.lm_head.weight.format == resumed.ref_model.lm_head.weight.format == "int12"
    """
    result = run(tmp_path, code, launcher=[*RUN[:-1], "auto"])
    assert result.returncode == 0, result.stderr


def test_a_rounded_reference_has_a_cache_of_its_own_and_a_late_freeze_is_refused(tmp_path):
    pytest.importorskip("trl")
    code = """if True:
        import datasets, math, os, pytest, torch, transformers, trl
        from tiny_trainer import TEXTS, llama, tokenizer, trainer_for

        if not os.path.exists("data"):  # TRL caches beside it
            rows = [{"prompt": "1 2", "chosen": " " + TEXTS[0], "rejected": " " + TEXTS[20]}] * 2
            datasets.Dataset.from_list(rows).save_to_disk("data")
        options = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "precompute_ref_log_probs": True}
        parts = {"train_dataset": datasets.load_from_disk("data"), "processing_class": tokenizer()}
        trainer = trl.DPOTrainer(llama(), llama(), trl.DPOConfig("out", **options), **parts)
        assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-5)
        if "LOWBIT_RUN_RECIPE" in os.environ:
            (trainer := trainer_for(llama(), "out")).model.lm_head.requires_grad_(False)
            pytest.raises(RuntimeError, trainer.train).match("Freeze it before")
            evaluator = transformers.Trainer(llama(), trainer.args, eval_dataset=trainer.eval_dataset)
            assert type(evaluator.model.lm_head.weight) is torch.nn.Parameter
    """
    for launcher in ([*RUN[:-1], "offload"], [sys.executable]):
        assert (result := run(tmp_path, code, launcher=launcher)).returncode == 0, result.stderr


def test_trl_can_load_the_reference_of_a_gguf_policy(tmp_path):
    pytest.importorskip("trl"), pytest.importorskip("gguf")
    code = """if True:
        import datasets, gguf_files, lowbit, math, pathlib, pytest, trl
        from tiny_trainer import tokenizer

        gguf_files.write(path := pathlib.Path("model.gguf"))
        rows = datasets.Dataset.from_list([{"prompt": "1 2", "chosen": " 3 4", "rejected": " 5 6"}] * 2)
        args = trl.DPOConfig("out", max_steps=1, use_cpu=True, bf16=False, report_to=[], save_strategy="no")
        policy = lowbit.load_pretrained(path)
        trainer = trl.DPOTrainer(policy, args=args, train_dataset=rows, processing_class=tokenizer())
        assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)
    """
    assert (result := run(tmp_path, code)).returncode == 0, result.stderr


def test_under_fsdp2(tmp_path):
    pytest.importorskip("datasets")
    code = """if True:
        import os
        from distributed.wrappers import as_if_fsdp2
        from tiny_trainer import llama, trainer_for

        trainer = trainer_for(llama(), "out", max_steps=2)
        trainer.is_fsdp_enabled = True
        with as_if_fsdp2(trainer.accelerator, "", "transformer_based_wrap"):
            trainer.train()
            trainer.save_model()
        print(f"a shard in {trainer.model.lm_head.weight.to_local().format}\\n", end="", flush=True)
        os._exit(0)
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    result = run(tmp_path, code, launcher=[*torchrun, *RUN[1:]])
    assert (result.returncode, result.stdout.count("a shard in int12")) == (0, 2), result.stderr
    assert (tmp_path / "out/model.safetensors").exists()


def test_the_lowbit_command_runs_trls_and_the_run_resumes(tmp_path):
    pytest.importorskip("trl")
    from tiny_trainer import TEXTS, llama, tokenizer

    llama().save_pretrained(tmp_path / "model"), tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    (tmp_path / "data/train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in TEXTS))
    command = "trl sft --model_name_or_path model --dataset_name data --max_steps 4 --save_steps 2 --use_cpu"
    command += " --bf16 false --report_to none --output_dir"
    launcher = [os.path.join(sysconfig.get_path("scripts"), "lowbit"), *RUN[3:]]
    for rest in (["whole"], ["resumed", "--resume_from_checkpoint", "whole/checkpoint-2"]):
        result = run(tmp_path, "", *command.split(), *rest, launcher=launcher)
        assert (result.returncode, "int12" in result.stderr) == (0, True), result.stderr
    whole, resumed = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed"))
    assert whole == resumed != (tmp_path / "model/model.safetensors").read_bytes()
