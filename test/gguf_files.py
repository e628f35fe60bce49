"""Tiny GGUF files, which the `gguf` package writes, and a `llama-server` that reads them."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import numpy as np
import pytest
import torch

KINDS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
ARCHITECTURES = ["llama", "llama3", "qwen2", "qwen3", "qwen3moe", "gemma3"]  # Mistral's files are "llama"
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
WIDTH, HEAD = 256, 32
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp on the PATH")


def random_blocks(kind, shape, seed=0):
    """Any bytes are valid codes. Blocks whose scales are not moderate are drawn again."""
    kind, generator = gguf.GGMLQuantizationType[kind], np.random.default_rng(seed)
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = generator.integers(256, size=(1 << 14, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, kind)).max(1)
    blocks = blocks[(largest > 0.02) & (largest < 0.3)]
    return blocks[generator.integers(len(blocks), size=np.prod(shape) // elements)].reshape(*shape[:-1], -1)


def _shapes(architecture, layers):
    own = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "attn_q": (WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH)}
    own |= {"attn_k": (2 * HEAD, WIDTH), "attn_v": (2 * HEAD, WIDTH)}
    if architecture == "qwen3moe":
        own |= {f"ffn_{each}_exps": (4, WIDTH, WIDTH) for each in ("gate", "up", "down")} | {"ffn_gate_inp": (4, WIDTH)}
    else:
        own |= {f"ffn_{each}": (WIDTH, WIDTH) for each in ("gate", "up", "down")}
    if architecture in ("qwen3", "qwen3moe", "gemma3"):
        own |= {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    if architecture == "gemma3":
        own |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    shapes = {f"blk.{layer}.{name}.weight": shape for layer in range(layers) for name, shape in own.items()}
    if architecture == "qwen2":
        shapes |= {f"blk.{layer}.attn_{x}.bias": own[f"attn_{x}"][:1] for layer in range(layers) for x in "qkv"}
    shapes |= {"token_embd.weight": (len(TOKENS), WIDTH), "output_norm.weight": (WIDTH,)}
    return shapes | ({} if architecture in ("gemma3", "llama3") else {"output.weight": (len(TOKENS), WIDTH)})


def write(path, architecture="llama", kinds=("Q4_0",), change=lambda writer: None, **options):
    """The matrices take `kinds` in turn. Only types that the package can quantize to get normal values."""
    name, layers, generator = architecture.replace("llama3", "llama"), 1 + (architecture == "gemma3"), torch.Generator()
    writer = gguf.GGUFWriter(path, name, **options)
    sizes = {"context_length": 256, "embedding_length": WIDTH, "block_count": layers, "feed_forward_length": WIDTH}
    sizes |= {"attention.head_count": WIDTH // HEAD, "attention.head_count_kv": 2}
    sizes |= {"attention.key_length": HEAD, "attention.value_length": HEAD}
    sizes |= {"expert_count": 4, "expert_used_count": 3, "expert_feed_forward_length": WIDTH} if "moe" in name else {}
    sizes |= {"attention.sliding_window": 8, "attention.sliding_window_pattern": 2} if name == "gemma3" else {}
    for key, value in sizes.items():
        writer.add_uint32(f"{name}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5), writer.add_rope_freq_base(5e4)
    if name in ("gemma3", "qwen3"):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR if name == "gemma3" else gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(4.0), writer.add_rope_scaling_orig_ctx_len(64)
    writer.add_tokenizer_model("llama"), writer.add_token_list(TOKENS), writer.add_token_scores([0.0] * len(TOKENS))
    writer.add_token_types([2, 3, 3, *[6] * 256]), writer.add_bos_token_id(1), writer.add_eos_token_id(2)
    writer.add_chat_template("{% for message in messages %}{{ message.content }}{% endfor %}")
    change(writer)
    if architecture == "llama3":
        kept = ((8192 / (2 * np.pi * 5e4 ** (np.arange(0, HEAD, 2) / HEAD)) - 1) / 3).clip(0, 1)
        writer.add_tensor("rope_freqs.weight", (1 / ((1 - kept) / 32 + kept)).astype(np.float32))
    for number, (key, shape) in enumerate(_shapes(architecture, layers).items()):
        values = torch.randn(shape, generator=generator.manual_seed(number)).mul(0.06).numpy() + ("norm" in key)
        kind = "F32" if len(shape) == 1 or "inp" in key else kinds[0 if "_exps" in key else number % len(kinds)]
        is_drawn = kind.endswith(("_K", "_NL", "_XS"))
        data = (
            random_blocks(kind, shape, number) if is_drawn else gguf.quantize(values, gguf.GGMLQuantizationType[kind])
        )
        writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@contextlib.contextmanager
def serving(path):
    """Yields a function that posts to a `llama-server` on the loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **content):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(content).encode())
        return json.load(opener.open(request, timeout=60))

    command = [
        "llama-server",
        "-m",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-t",
        "1",
        "-c",
        "256",
        "-np",
        "1",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None and not _answers(post):
                time.sleep(0.05)
            assert server.poll() is None, f"llama-server cannot load {path}"
            yield post
        finally:
            server.kill()


def _answers(post):
    with contextlib.suppress(OSError):
        return bool(post("tokenize", content="a"))
    return False


def log_probabilities(path, prompts):
    """Of each prompt's next token, in llama.cpp."""
    found = torch.full((len(prompts), len(TOKENS)), torch.nan)
    with serving(path) as post:
        for row, prompt in zip(found, prompts):
            options = {"n_predict": 1, "n_probs": len(TOKENS), "cache_prompt": False, "grammar": 'root ::= "a"'}
            for each in post("completion", prompt=prompt.tolist(), **options)["completion_probabilities"][0][
                "top_logprobs"
            ]:
                row[each["id"]] = each["logprob"]
    return found
