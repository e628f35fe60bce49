"""Reads the one kernel in a PTX module."""

import re
from typing import NamedTuple

_NOT_CODE = re.compile(r"//.*|^\s*\.(?:loc|file|pragma)\b.*", re.MULTILINE)
_STATEMENT = re.compile(r"[\s{}]*(?:(?P<label>[$\w]+):(?!:)|(?P<text>[^;]+);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


class Instruction(NamedTuple):
    """`@%p1 add.rn.f32 %r1, %r2, %r3` has the guard "%p1", the name "add" and the modifiers "rn" and "f32"."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]


class Kernel(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(ptx):
    entry = _NOT_CODE.sub("", ptx).partition(".entry")[2].partition(".section")[0]
    signature, _, body = entry.partition("\n{")
    kernel = Kernel(re.findall(r"\w+_param_\d+", signature), [], {})
    for statement in _STATEMENT.finditer(body):
        if statement["label"]:
            kernel.labels[statement["label"]] = len(kernel.instructions)
        elif not statement["text"].startswith("."):  # a declaration
            guard, opcode, operands = _INSTRUCTION.fullmatch(statement["text"]).groups()
            name, *modifiers = opcode.split(".")
            kernel.instructions.append(Instruction(guard, name, modifiers, _OPERAND.findall(operands)))
    return kernel


def elements_of(operand):
    """The registers of `{%r1, %r2}`, or the one of `%r1`."""
    return re.findall(r"[^{},\s]+", operand)
