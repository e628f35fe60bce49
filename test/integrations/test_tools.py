"""The plug-ins, in the real tools. axolotl, ms-swift and LLaMA-Factory pin other libraries' versions.

So each has an environment of its own, with lowbit installed. LOWBIT_TOOLS names the folder that holds those.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from helpers import assert_same
from tiny_trainer import TEXTS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run_tool(tmp_path):
    """In a folder with a tiny model and its data. It returns what the command printed."""

    def run(environment, command):
        programs = Path(os.environ["LOWBIT_TOOLS"], environment, "bin")
        if not (tmp_path / "model").exists():
            sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
            config = transformers.AutoConfig.from_pretrained(SMOLLM2, num_hidden_layers=1, head_dim=32, **sizes)
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(
                tmp_path / "model"
            )
            transformers.AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(tmp_path / "model")
            rows = [{"instruction": "Count.", "input": "", "output": text} for text in TEXTS]
            (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        variables = os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "DO_NOT_TRACK": "1"}
        result = subprocess.run(command.split(), cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
        return result.stdout + result.stderr

    return run


def assert_resumed(folder, outputs, final="."):
    assert all('lowbit applied the recipe "smallest"' in output and "int12" in output for output in outputs)
    whole, resumed = (
        safetensors.torch.load_file(folder / x / final / "model.safetensors") for x in ("whole", "resumed")
    )
    assert_same(resumed, whole)
    assert not (folder / "resumed/checkpoint-2").exists()
    start, end = (transformers.AutoModelForCausalLM.from_pretrained(folder / x) for x in ("model", f"whole/{final}"))
    assert 1e-4 < (start.lm_head.weight - end.lm_head.weight).abs().mean() < 4e-3


def test_axolotl(run_tool, tmp_path):
    config = {
        **{"plugins": ["lowbit.integrations.axolotl.LowbitPlugin"], "lowbit_recipe": "smallest", "base_model": "model"},
        **{"datasets": [{"path": "data.jsonl", "ds_type": "json", "type": "alpaca"}], "sequence_len": 128},
        **{"micro_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-3, "max_steps": 4},
        **{"save_steps": 2, "bf16": False, "dataset_num_proc": 1},
    }
    outputs = []
    for extra in ({"output_dir": "whole"}, {"output_dir": "resumed", "resume_from_checkpoint": "whole/checkpoint-2"}):
        (tmp_path / "config.yaml").write_text(json.dumps(config | extra))
        outputs.append(run_tool("axolotl", "axolotl train config.yaml --launcher python"))
    assert_resumed(tmp_path, outputs)


def test_swift(run_tool, tmp_path):
    (tmp_path / "plugin.py").write_text("import lowbit.integrations.swift")
    command = "swift sft --external_plugins plugin.py --callbacks lowbit_smallest --model model --model_type llama"
    command += " --template chatml --tuner_type full --dataset data.jsonl --max_steps 4 --save_steps 2 --use_hf true"
    command += " --learning_rate 1e-3 --torch_dtype float32 --bf16 false --fp16 false --use_cpu true --report_to none"
    command += " --gradient_accumulation_steps 2 --add_version false --dataloader_num_workers 0 --output_dir "
    outputs = [run_tool("swift", command + x) for x in ("whole", "resumed --resume_from_checkpoint whole/checkpoint-2")]
    assert_resumed(tmp_path, outputs, "checkpoint-4")


def test_llama_factory(run_tool, tmp_path):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"counting": {"file_name": "data.jsonl"}}))
    command = "lowbit run --recipe smallest llamafactory-cli train --stage sft --do_train --finetuning_type full"
    command += " --model_name_or_path model --dataset counting --dataset_dir . --template chatml --max_steps 4"
    command += " --save_steps 2 --learning_rate 1e-3 --use_cpu --report_to none --output_dir "
    endings = ("whole", "resumed --resume_from_checkpoint whole/checkpoint-2")
    assert_resumed(tmp_path, [run_tool("llamafactory", command + ending) for ending in endings])
