"""The `lowbit` command, which is also `python -m lowbit`."""

import argparse
from collections.abc import Sequence

from lowbit.cli import check, merge, plan, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lowbit", description=f"Without a command: {check.__doc__}")
    check.add_arguments(parser)
    parser.set_defaults(main=check.main)
    commands = parser.add_subparsers(title="commands")
    for name, module in {"run": run, "plan": plan, "merge": merge}.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main, parser=command)
    arguments = parser.parse_args(argv)
    return arguments.main(arguments)
