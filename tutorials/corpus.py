"""Text to train on: the user's own file, or the source of Python's standard library."""

import codecs
import sysconfig
import unicodedata
from pathlib import Path

import charset_normalizer
import torch
from torch import Tensor

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def standard_library() -> str:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in sources)


def read_text(path: Path, encoding: str | None = None) -> str:
    """The same string whatever the file's encoding and line endings."""
    try:
        data = path.read_bytes()
        text = data.decode(encoding or _encoding_of(data, path))
    except (OSError, UnicodeError, LookupError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Check the path, or name its --encoding.") from None
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def _encoding_of(data: bytes, path: Path) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    if b"\0" not in data and data.decode(errors="ignore").encode() == data:
        return "utf-8"
    guesses = charset_normalizer.from_bytes(data)
    best = guesses.best()
    if best is None:
        raise SystemExit(f"{path} does not look like text. Pass a plain text file, or name its --encoding.")
    # Text in Latin letters fits many code pages, and Windows-1252 is by far the most common of them.
    mostly_ascii = sum(byte < 128 for byte in data[:100_000]) > 0.8 * len(data[:100_000])
    western = mostly_ascii and any("cp1252" in guess.could_be_from_charset for guess in guesses)
    encoding = "cp1252" if western else best.encoding
    print(f"Reading {path} as {encoding}. If that is wrong, name its --encoding.")
    return encoding


class Corpus:
    """Random windows of tokens. A batch depends only on its number, so a resumed run sees the same data."""

    def __init__(self, tokens: Tensor, context: int = 64, batch_size: int = 16) -> None:
        needed = 10 * (context + 2)
        if len(tokens) < needed:
            raise SystemExit(f"The text has {len(tokens)} tokens. Pass one with at least {needed}.")
        split = len(tokens) * 9 // 10
        self._training, self._held_out = tokens[:split], tokens[split:]
        self._context, self._batch_size = context, batch_size

    @classmethod
    def of_bytes(cls, text: str, **sizes: int) -> "Corpus":
        return cls(torch.tensor(bytearray(text.encode()), dtype=torch.uint8), **sizes)

    def batch(self, number: int) -> Tensor:
        return self._windows(self._training, number)

    def held_out(self, batches: int = 20) -> list[Tensor]:
        return [self._windows(self._held_out, number) for number in range(batches)]

    def _windows(self, tokens: Tensor, seed: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(len(tokens) - self._context, (self._batch_size, 1), generator=generator)
        return tokens[starts + torch.arange(self._context + 1)].long()
