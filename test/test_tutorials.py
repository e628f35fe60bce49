import json
import re
import socket
import subprocess
import sys

import pytest
from corpus import Corpus, read_text
from helpers import ROOT

import lowbit

pytest.importorskip("tqdm", reason="needs the tutorials extra")

WESTERN = "Le cœur a ses raisons que la raison ne connaît point. Où est passé l’été, déjà fini ?\n" * 20
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 20


def run_tutorial(name, *args, launcher=()):
    command = [sys.executable, *launcher, ROOT / "tutorials" / name, *args]
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_train_gpt(tmp_path):
    (tmp_path / "text").write_text(WESTERN, encoding="utf-16")
    output = run_tutorial("train_gpt.py", "--steps", 10, "--text", tmp_path / "text", "--encoding", "utf-16")
    losses = [float(loss) for loss in re.findall(r"(\d\.\d{4}) ", output)]
    assert losses[0] < 4
    assert losses == pytest.approx(losses[:1] * 4, rel=0.05)


def losses_in(output):
    return [float(loss) for loss in re.findall(r"loss (\d\.\d{4})", output)]


def test_any_optimizer():
    output = run_tutorial("any_optimizer.py", "--steps", 10)
    losses, peaks = losses_in(output), [float(each) for each in re.findall(r"peak of ([\d.]+)", output)]
    assert len(losses) == len(peaks) == 6
    assert max(losses) < 5
    assert losses[1::2] == pytest.approx(losses[0::2], rel=0.01)
    assert all(low_bit < fp32 for low_bit, fp32 in zip(peaks[1::2], peaks[0::2]))


def test_change_precision():
    in_fp8, loaded, trained, exported = losses_in(run_tutorial("change_precision.py", "--steps", 20))
    assert loaded == pytest.approx(in_fp8, rel=0.01)
    assert exported == trained < loaded


def test_finetune():
    output = run_tutorial("finetune.py", "--steps", 2, "--model", "EleutherAI/pythia-14m")
    fp32, fp8 = ([float(number) for number in re.findall(r" (\d[\d.]*)", row)] for row in output.splitlines()[1:])
    assert fp8[:2] == pytest.approx(fp32[:2], rel=0.05)
    assert fp8[2] < fp32[2]
    assert fp8[3] < 0.3 * fp32[3]
    assert "AdamWFp8 steps as fused kernels" in output


def test_published(tmp_path):
    pytest.importorskip("compressed_tensors")
    output = run_tutorial("published.py", tmp_path, "--model", "EleutherAI/pythia-14m")
    before, trained, served = losses_in(output)
    assert served == pytest.approx(trained, abs=1e-3)
    assert trained < before - 0.1


def test_gguf_chat(tmp_path):
    pytest.importorskip("gguf")
    import gguf_files

    source, target = gguf_files.write(tmp_path / "in.gguf"), tmp_path / "out.gguf"
    before, after = losses_in(run_tutorial("gguf_chat.py", source, target, "--steps", 5, "--lr", 1e-3))
    assert after < before / 2
    assert target.stat().st_size == source.stat().st_size


def test_grpo(tmp_path):
    output = run_tutorial("grpo.py", tmp_path, "--model", "EleutherAI/pythia-14m")
    distance, first, last = map(float, re.findall(r" (\d\.\d+)", output)[-3:])
    assert distance == 0
    assert last > first + 0.1


def test_will_it_fit():
    output = run_tutorial("will_it_fit.py", "--model", "EleutherAI/pythia-14m", "--memory", "1.5GB")
    assert "Nothing fits" in output
    assert "1024 tokens: safest" in output


def test_diagnose(tmp_path):
    pytest.importorskip("matplotlib")
    output = run_tutorial("diagnose.py", tmp_path / "picture.png")
    assert "Problems: 12, and with residuals 0" in output
    assert (tmp_path / "picture.png").exists()


def test_qlora(tmp_path):
    pytest.importorskip("bitsandbytes")
    output = run_tutorial("qlora.py", tmp_path, "--steps", 30, "--tokens", 64, "--model", "EleutherAI/pythia-14m")
    before, trained, resumed = losses_in(output)
    assert resumed == trained < before
    assert re.search(r"(\d+) of \1 quantized weights are written exactly", output)
    assert re.search(r"without lowbit:\ndef .{10}", output, re.DOTALL)


def test_sharded(tmp_path):
    def run(ranks, steps):
        # A fixed address, since the machine's own name may not resolve.
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]
        model = ["--model", "EleutherAI/pythia-14m"]
        return run_tutorial("sharded.py", tmp_path, *model, "--steps", steps, launcher=launcher)

    pytest.importorskip("transformers")
    from pretrained import tokenized_corpus

    (before, saved), second = losses_in(run(2, 10)), run(3, 20)
    assert "step 10 on 3 ranks" in second
    assert losses_in(second)[0] == saved < before - 0.05
    given, returned = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("published", "tuned"))
    assert returned["quantization_config"] == given["quantization_config"]
    tokens = tokenized_corpus(str(tmp_path / "tuned"), context=128, batch_size=1).batch(0)
    served = lowbit.load_pretrained(tmp_path / "tuned")
    assert served(tokens, labels=tokens).loss.item() == pytest.approx(losses_in(second)[1], abs=1e-3)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((WESTERN, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        (RUSSIAN, "cp1251"),
    ],
    ids=lambda value: value[:9],
)
def test_text_reads_the_same_in_any_encoding(tmp_path, text, encoding, ending):
    (tmp_path / "text").write_bytes(text.replace("\n", ending).encode(encoding))
    assert read_text(tmp_path / "text", None if "utf-8" in encoding else encoding) == text


def test_unusable_text_is_reported(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 9 + b"\xd8")
    with pytest.raises(SystemExit, match="can't decode.*name its --encoding"):
        read_text(tmp_path / "binary")
    with pytest.raises(SystemExit, match="No such file"):
        read_text(tmp_path / "missing")
    with pytest.raises(SystemExit, match="has 5 tokens"):
        Corpus.of_bytes("short")
