import re
import subprocess
import sys

import pytest
from helpers import ROOT

pytest.importorskip("charset_normalizer", reason="needs the tutorials extra")
from corpus import Corpus, read_text  # noqa: E402

WESTERN = "Le cœur a ses raisons que la raison ne connaît point. Où est passé l’été, déjà fini ?\n" * 20
RUSSIAN = "Все счастливые семьи похожи друг на друга, каждая несчастливая семья несчастлива по-своему.\n" * 20


def run_tutorial(name, *args):
    result = subprocess.run(
        [sys.executable, ROOT / "tutorials" / name, *map(str, args)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_train_gpt(tmp_path):
    (tmp_path / "text").write_text(WESTERN, encoding="utf-16")
    output = run_tutorial("train_gpt.py", "--steps", 10, "--text", tmp_path / "text")
    losses = [float(loss) for loss in re.findall(r"(\d\.\d{4}) ", output)]
    assert losses[0] < 4
    assert losses == pytest.approx(losses[:1] * 4, rel=0.05)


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
    assert read_text(tmp_path / "text") == text


def test_unusable_text_is_reported(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)) * 9 + b"\xd8")
    with pytest.raises(SystemExit, match="does not look like text"):
        read_text(tmp_path / "binary")
    with pytest.raises(SystemExit, match="No such file"):
        read_text(tmp_path / "missing")
    with pytest.raises(SystemExit, match="has 5 tokens"):
        Corpus.of_bytes("short")
