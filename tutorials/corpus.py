"""Text to train on: the user's own file, or the source of Python's standard library."""

import sysconfig
from pathlib import Path

import torch
from torch import Tensor


def standard_library() -> str:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(path.read_text(encoding="utf-8", errors="replace") for path in sources)


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        return path.read_text(encoding=encoding or "utf-8-sig")  # UTF-8, with or without Windows' byte order mark
    except (OSError, UnicodeError, LookupError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. Check the path, or name its --encoding.") from None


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
