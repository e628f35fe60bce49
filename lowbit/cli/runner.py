"""The process in which `lowbit run` runs a program. It is started by its path, and imports neither lowbit nor PyTorch.

Its arguments are the file that marks a recipe as applied, "script" or "module", and the program's own command line.
"""

import atexit
import importlib.metadata
import importlib.util
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any


def main() -> None:
    _, mark, kind, *sys.argv = sys.argv
    succeeded: list[bool] = []
    atexit.register(_check_mark, Path(mark), os.getpid(), succeeded)  # it runs last, when children have been joined
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    try:
        status = _run_module(sys.argv[0]) if kind == "module" else _run(sys.argv[0])
    except SystemExit as exit:
        status = exit.code
    succeeded.append(not status)
    sys.exit(status)


def _run_module(name: str) -> Any:
    sys.path.insert(0, os.getcwd())
    parts, spec = name.split("."), None
    for own in (".".join(parts[: count + 1]) for count in range(len(parts))):
        if (
            not all(parts)
            or (spec and not spec.submodule_search_locations)
            or not (spec := importlib.util.find_spec(own))
        ):
            return _refuse(f"there is no module named {name!r}.")
    if spec and spec.submodule_search_locations and not importlib.util.find_spec(f"{name}.__main__"):
        return _refuse(f"the package named {name!r} has no __main__ to run.")
    runpy.run_module(name, run_name="__main__", alter_sys=True)
    return None


def _run(name: str) -> Any:
    if os.path.isfile(name):
        sys.path.insert(0, os.path.dirname(os.path.realpath(name)))
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        script.__file__ = os.path.abspath(name)
        exec(compile(Path(name).read_bytes(), script.__file__, "exec"), vars(script))
        return None
    for command in importlib.metadata.entry_points(group="console_scripts", name=name):
        return command.load()()
    hint = " Leave that word out." if name.startswith("python") and not name.endswith(".py") else ""
    return _refuse(f"there is no script, nor a command of this Python environment, named {name!r}.{hint}")


def _refuse(message: str) -> int:
    print(f"lowbit run: {message}", file=sys.stderr)
    return 2


def _check_mark(mark: Path, process: int, succeeded: list[bool]) -> None:
    if os.getpid() != process:  # a forked child
        return
    if mark.exists():
        mark.unlink()
    elif any(succeeded):
        sys.stdout.flush()
        _refuse(
            "the program has ended, and the recipe was never applied, since nothing called Trainer.train(). "
            "For a loop of your own, use quantize_, quantize_gradients_ and a lowbit optimizer."
        )
        os._exit(1)


if __name__ == "__main__":
    main()
