"""Counts the kernel launches and the memory traffic in a compiled program's HLO text.

A kernel's traffic is the size of its operands and results. That ignores caches, repeated gathers and
contention between atomic updates.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?P<entry>ENTRY )?%(?P<name>\S+) [^\n]*\{\n(?P<body>.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(?P<name>\S+) = (?P<shape>.+?) (?P<opcode>[a-z-]+)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)$",
    re.M,
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)[a-z0-9]*)\[(?P<dimensions>[\d,]*)\]")
_WORKSPACE = re.compile(r"[su]8\[\d+\]\S*\)$")  # the last result of a cuBLAS or cuDNN call
_OPCODES_WITHOUT_KERNEL = re.compile(
    "parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|after-all|add-dependency|.*-done"
)


class Kernel(NamedTuple):
    scope: str  # op_name: the enclosing Flax modules and JAX transformations
    launch_count: int
    byte_count: int  # summed over its launches


@dataclasses.dataclass(frozen=True)
class _Instruction:
    opcode: str
    operands: list[str]
    result_bytes: int
    attributes: str

    def find_attribute(self, pattern: str, default: str = "") -> str:
        return match[1] if (match := re.search(pattern, self.attributes)) else default


type _Computation = dict[str, _Instruction]


def list_kernels(hlo_text: str) -> list[Kernel]:
    """Returns the kernels in `hlo_text`. A loop with a data-dependent trip count counts as one iteration."""
    computations = {
        "ENTRY" if match["entry"] else match["name"]: _parse_computation(match["body"])
        for match in _COMPUTATION.finditer(hlo_text)
    }

    def visit_computation(computation: _Computation, launch_count: int) -> Iterator[Kernel]:
        for instruction in computation.values():
            if _OPCODES_WITHOUT_KERNEL.fullmatch(instruction.opcode):
                continue
            callee = computations.get(instruction.find_attribute(r"\b(?:body|calls|to_apply)=%([^,\s]+)"), {})
            if instruction.opcode in ("while", "call"):
                trip_count = int(instruction.find_attribute(r'known_trip_count":\{"n":"(\d+)', "1"))
                yield from visit_computation(callee, launch_count * trip_count)
                continue
            if instruction.opcode.startswith("fusion"):
                byte_count = _count_fusion_bytes(callee)
            else:
                operand_bytes = sum(computation[name].result_bytes for name in instruction.operands)
                byte_count = operand_bytes + instruction.result_bytes
            scope = instruction.find_attribute(r'op_name="(.*?)"')
            yield Kernel(scope, launch_count, launch_count * byte_count)

    return list(visit_computation(computations["ENTRY"], 1))


def _parse_computation(body: str) -> _Computation:
    computation = {}
    for match in _INSTRUCTION.finditer(body):
        shape = _WORKSPACE.sub("", match["shape"]) if match["opcode"] == "custom-call" else match["shape"]
        operands = re.findall(r"%([^,\s]+)", match["operands"])
        computation[match["name"]] = _Instruction(
            match["opcode"], operands, _count_bytes(shape), match["attributes"]
        )
    return computation


def _count_bytes(shape: str) -> int:
    return sum(
        int(array["bits"] or 8) // 8 * math.prod(map(int, re.findall(r"\d+", array["dimensions"])))
        for array in _ARRAY.finditer(shape)
    )


def _count_fusion_bytes(fusion: _Computation) -> int:
    """Returns the bytes that `fusion` reads and writes.

    An operand that is only sliced counts as its slices, and an in-place update as the updated elements.
    """
    *_, root = fusion.values()
    byte_count = root.result_bytes
    for name, parameter in fusion.items():
        if parameter.opcode != "parameter":
            continue
        users = [user for user in fusion.values() if name in user.operands]
        updates = [
            user for user in users if user.opcode == "dynamic-update-slice" and user.operands[0] == name
        ]
        if updates:
            byte_count += fusion[updates[0].operands[1]].result_bytes - parameter.result_bytes
        elif all(user.opcode in ("slice", "dynamic-slice") for user in users):
            byte_count += min(parameter.result_bytes, sum(user.result_bytes for user in users))
        else:
            byte_count += parameter.result_bytes
    return byte_count
