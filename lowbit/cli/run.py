"""Runs an unchanged script, and applies a recipe to each Trainer in it or in the processes that it starts."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from lowbit.integrations import launcher
from lowbit.recipes import NAMES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --recipe RECIPE (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("--recipe", type=str.lower, choices=NAMES, required=True)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="a script, or an installed command such as trl")


def main(arguments: argparse.Namespace) -> int:
    """This process becomes a fresh Python, since a script may set variables that PyTorch reads on its import."""
    words = arguments.program[arguments.program[:1] == ["--"] :]
    if not words:
        arguments.parser.error("name the script to run")
    mark = os.path.join(tempfile.gettempdir(), f"lowbit-run-{os.urandom(8).hex()}")
    runner, kind = Path(__file__).with_name("runner.py"), "module" if arguments.is_module else "script"
    command, environment = (
        [sys.executable, str(runner), mark, kind, *words],
        launcher.environment(arguments.recipe, mark),
    )
    if os.name != "nt":  # Windows cannot replace a process
        os.execve(sys.executable, command, environment)
    return subprocess.call(command, env=environment)
