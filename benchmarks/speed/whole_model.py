"""A whole model's time to generate a token, and the host's time in a training step."""

import argparse
import copy
import json
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import lowbit
from benchmarks.common import print_table, seconds

FORMATS = ("int12", "fp8", "int8", "nf4", "int4", "mxfp4", "nvfp4")
TOKENS = 8


def llama(width: int, inner: int, layers: int, vocabulary: int) -> Any:
    torch.manual_seed(0)
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 256, 1)}
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads))


def interleaved(calls: dict[str, Callable[[], Any]], rounds: int) -> list[dict[str, float]]:
    return [{name: seconds(call) for name, call in calls.items()} for _ in range(rounds + 1)][1:]


def spread(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return f"{middle:.2f}× ({low:.2f} to {high:.2f})"


def generation(rounds: int) -> Iterator[list[str]]:
    """Six layers of a 1B Llama. The weights have residuals, as in a rollout during training."""
    plain = llama(2048, 8192, 6, 1024).eval()
    models = {"FP32": plain, "BF16": copy.deepcopy(plain).bfloat16()}
    for format in FORMATS:
        models[format] = lowbit.quantize_(copy.deepcopy(plain), format)
        for weight in models[format].parameters():
            if isinstance(weight, lowbit.QuantizedWeight):
                lowbit.tensor.access.start_residual(weight)
    models["bitsandbytes' NF4"] = in_bitsandbytes(models["BF16"])
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    columns: dict[str, list[str]] = {}
    for batch, theirs in zip((1, 8), in_llama_cpp(plain)):
        prompt = torch.ones(batch, 1, dtype=torch.long)
        times = interleaved({name: partial(x.generate, prompt, **options) for name, x in models.items()}, rounds)
        fastest = min(("FP32", "BF16"), key=lambda name: statistics.median(each[name] for each in times))
        per_token = statistics.median(each[fastest] for each in times) / TOKENS
        columns.setdefault("The faster of FP32 and BF16", []).append(f"{fastest}, {1e3 * per_token:.0f} ms")
        for name in list(models)[2:]:
            columns.setdefault(name, []).append(spread([each[name] / each[fastest] for each in times]))
        columns.setdefault("llama.cpp's Q4_0", []).append(f"{theirs / per_token:.2f}×" if theirs else "Not installed")
    return ([name, *cells] for name, cells in columns.items())


def in_bitsandbytes(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
        )
        return type(model).from_pretrained(folder, quantization_config=config, device_map="cpu")


def in_llama_cpp(model: Any) -> list[float]:
    """Seconds for one token and for eight at once, from `llama-bench` on a file with the model's shapes."""
    if not shutil.which("llama-bench"):
        return [0.0, 0.0]
    import gguf

    config, names = model.config, gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder, "model.gguf"), "llama")
        writer.add_context_length(64), writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size), writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads), writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(1e-6), writer.add_vocab_size(config.vocab_size)
        writer.add_tokenizer_model("none")
        for name, values in model.state_dict().items():
            kind = gguf.GGMLQuantizationType["Q4_0" if values.dim() == 2 else "F32"]
            own_name = names.get_name(name, try_suffixes=[".weight"])
            writer.add_tensor(own_name, gguf.quantize(values.numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
        command = ["llama-bench", "-m", path, "-t", str(torch.get_num_threads()), "-p", "8", "-n", "8", "-o", "json"]
        eight, one = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [1 / one["avg_ts"], 8 / eight["avg_ts"]]


def host_time(rounds: int) -> Iterator[list[str]]:
    """32 layers so narrow that only the host's work counts, with activation checkpointing and clipping."""
    tokens, steps = torch.ones(1, 8, dtype=torch.long), {}

    def step(model: Any, optimizer: torch.optim.Optimizer, clips: bool) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for name in ("Stock", "8-bit gradients", "Stepping in backward"):
        model = llama(64, 64, 32, 64)
        model.gradient_checkpointing_enable()
        if name == "Stock":
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        else:
            optimizer = lowbit.optim.AdamW4bit(lowbit.quantize_(model, "int12").parameters())
        if name == "8-bit gradients":
            lowbit.quantize_gradients_(model)
        if name == "Stepping in backward":
            lowbit.step_in_backward(optimizer, max_norm=1.0)
        steps[name] = partial(step, model, optimizer, name != "Stepping in backward")
    times = interleaved(steps, rounds)[1:]
    yield ["Stock", f"{1e3 * statistics.median(each['Stock'] for each in times):.0f} ms"]
    yield from ([name, spread([each[name] / each["Stock"] for each in times])] for name in list(steps)[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["generation", "host"])
    only = parser.parse_args().only
    if only != "generation":
        print_table("A training step: the median and the quartiles", ["Recipe", "Host's time"], host_time(31))
    if only != "host":
        print_table("Time per token: the median and the quartiles", ["Weights", "One sequence", "Eight"], generation(5))


if __name__ == "__main__":
    main()
