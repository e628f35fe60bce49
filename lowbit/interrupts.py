"""Holds signals back until a step is whole, since many scripts save a checkpoint on Ctrl-C or SIGTERM."""

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` makes enums, which is slow for every signal
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_NUMBERS = sorted(map(int, signal.valid_signals()))
_handlers: dict[int, Callable[..., Any]] = {}  # the program's own
_pending: dict[int, Any] = {}  # each signal's frame
_deferrals: "weakref.WeakSet[Deferral]" = weakref.WeakSet()


class Deferral:
    """Between `start` and `stop`, a signal waits if `is_busy()`. A second Ctrl-C does not, in case the step hangs."""

    def __init__(self, is_busy: Callable[[], bool] = lambda: True) -> None:
        self.is_busy = is_busy

    def start(self) -> None:
        if threading.current_thread() is not threading.main_thread():  # only that one runs handlers
            return
        _deferrals.add(self)
        for number, handler in zip(_NUMBERS, map(_signal.getsignal, _NUMBERS)):
            if callable(handler) and handler is not _defer:
                _handlers[number] = handler
                _signal.signal(number, _defer)

    def stop(self) -> None:
        _deferrals.discard(self)
        if threading.current_thread() is not threading.main_thread() or _is_busy():
            return
        for number, handler in _handlers.items():
            if _signal.getsignal(number) is _defer:
                _signal.signal(number, handler)
        with ExitStack() as deliveries:  # each is delivered, even if one raises
            while _pending:
                number, frame = _pending.popitem()
                deliveries.callback(_handlers[number], number, frame)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    deferral = Deferral()
    try:
        deferral.start()
        yield
    finally:
        deferral.stop()


def _is_busy() -> bool:
    return any(each.is_busy() for each in _deferrals)


def _defer(number: int, frame: Any) -> None:
    if _is_busy() and not (number == signal.SIGINT and number in _pending):
        _pending[number] = frame
    else:
        _pending.pop(number, None)
        _handlers[number](number, frame)
