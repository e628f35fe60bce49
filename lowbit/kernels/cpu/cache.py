"""Keeps machine code on disk through Numba's cache, with the checksum that this lacks."""

import functools
import hashlib
import pickle
from pathlib import Path
from typing import Any

from numba.core import caching, ccallback, serialize

from lowbit.notices import warn_once


def compile_c_function(function: Any, signature: Any, digest: str = "") -> Any:
    # Numba notices edits only to the function's own file. Naming it after everything that shapes its code
    # keeps the cache fresh, and keeps processes that compile different programs out of each other's files.
    identity = hashlib.sha256(repr((digest, _generator_source())).encode()).hexdigest()
    function.__name__ = function.__qualname__ = f"{function.__name__}_{identity[:32]}"
    compiled: Any = ccallback.CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    try:
        compiled._cache = _CheckedCache(function)
    except (RuntimeError, OSError) as error:  # no directory is writable
        _warn_uncached(error)
    compiled.compile()
    return compiled


class _CheckedEntries(caching.CompileResultCacheImpl):
    """Damaged machine code would crash, or worse, compute something else."""

    def reduce(self, result: Any) -> tuple[bytes, bytes]:
        data = serialize.dumps(super().reduce(result))
        return self._checksum(data, result.codegen), data

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        checksum, data = entry
        if checksum != self._checksum(data, target_context.codegen()):
            raise ValueError("The checksum is wrong.")
        return super().rebuild(target_context, pickle.loads(data))

    def _checksum(self, data: bytes, codegen: Any) -> bytes:
        """With the name and the CPU in it, because another function's or another machine's code is as harmful."""
        return hashlib.sha256(repr((self.filename_base, codegen.magic_tuple())).encode() + data).digest()


class _CheckedCache(caching.FunctionCache):
    _impl_class = _CheckedEntries
    _is_damaged = False

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # unpickling damaged bytes can raise almost anything
            self._is_damaged = True
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            if self._is_damaged:
                self.flush()
            super().save_overload(signature, result)
        except OSError as error:
            _warn_uncached(error)


def _warn_uncached(error: Exception) -> None:
    warn_once(
        f"lowbit cannot use its kernel cache ({type(error).__name__}), so each process compiles its kernels again. "
        "Set NUMBA_CACHE_DIR to an empty, writable directory."
    )


@functools.cache
def _generator_source() -> list[bytes]:
    """The graph has its own digest. This is the code that turns it into machine code, and that describes a job."""
    here = Path(__file__).parent
    shared = [here.parent / name for name in ("job.py", "product.py", "program.py", "trace.py")]
    return [path.read_bytes() for path in (*sorted(here.glob("*.py")), *shared)]
