"""Fail if a hot loop of the vector kernels spills a vector register to the stack.

    check_spills.py BUILD_DIRECTORY...

reads the assembly that a build with -DSTOKER_KEEP_ASSEMBLY=ON has left. A hot loop is an innermost
one with many multiplications. One spilled accumulator there can cost a third of a kernel's speed,
and comes and goes with unrelated edits and with the compiler.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

MIN_MULTIPLICATIONS = 6
# Row programs and the sampler have no accumulators, and some have more constants than registers.
CHECKED = ("matmul", "layers", "lora")
PORTABLE = "portable.dir"  # These kernels are written to be right anywhere, and not to be fast.

_FUNCTION = re.compile(r"^(_Z[\w.]+):", re.MULTILINE)
_LABEL = re.compile(r"^(\.L\w+):")
_BRANCH = re.compile(r"^\s+(?:j\w+|b|b\.?\w\w|[ct]bn?z)\s[^#/]*?(\.L\w+)")
_NO_FALL_THROUGH = re.compile(r"^\s+(jmpq?|b|br|retq?)(\s|$)")
_MULTIPLICATION = re.compile(
    r"^\s+(\{vex\} )?(vfmadd\w+ps|vpmadd|vpdp|vdpbf16|fmla|u?s(dot|mmla)|bfdot)"
)
# clang says so in a comment. GCC names the slot after the stack frame pointer: on x86 as the last
# operand of a move, and on Arm in a store.
_SPILL = re.compile(
    r"(16|32|64)-byte (Folded )?Spill"
    r"|^\s+vmov\w+\s+%[xyz]mm\d+, [^#]*#.*%sfp"
    r"|^\s+st[rp]\s+q\d+.*%sfp"
)


class Loop(NamedTuple):
    """An innermost loop of a function, as lines of assembly."""

    function: str
    lines: list[str]

    def count(self, pattern: re.Pattern[str]) -> int:
        return sum(1 for line in self.lines if pattern.search(line))


class Function:
    """A function's basic blocks, by number, and the blocks that can follow each."""

    def __init__(self, name: str, lines: list[str]) -> None:
        self.name = name
        self.blocks: list[list[str]] = [[]]
        labels = {}
        for line in lines:
            if found := _LABEL.match(line):
                self.blocks.append([])
                labels[found[1]] = len(self.blocks) - 1
            self.blocks[-1].append(line)
            if _BRANCH.match(line) or _NO_FALL_THROUGH.match(line):
                self.blocks.append([])
        self.successors: list[set[int]] = [set() for _ in self.blocks]
        for number, block in enumerate(self.blocks[:-1]):
            last = block[-1] if block else ""
            if (found := _BRANCH.match(last)) and found[1] in labels:
                self.successors[number].add(labels[found[1]])
            if not _NO_FALL_THROUGH.match(last):
                self.successors[number].add(number + 1)

    def innermost_loops(self, blocks: set[int]) -> Iterator[set[int]]:
        """Yield the cycles among these blocks that hold no other, once their entries are gone."""
        reached = {block: self._reachable(block, blocks) for block in blocks}
        cycles = {
            frozenset(other for other in reached[block] if block in reached[other])
            for block in blocks
            if block in reached[block]
        }
        for cycle in cycles:
            outside = set(range(len(self.blocks))) - cycle
            entries = cycle & set().union(*(self.successors[block] for block in outside))
            inner = list(self.innermost_loops(set(cycle - entries))) if entries else []
            yield from inner or [set(cycle)]

    def _reachable(self, start: int, blocks: set[int]) -> set[int]:
        reached: set[int] = set()
        pending = [start]
        while pending:
            new = (self.successors[pending.pop()] & blocks) - reached
            reached |= new
            pending += new
        return reached


def hot_loops(assembly: str) -> Iterator[Loop]:
    _, *parts = _FUNCTION.split(assembly)
    for name, text in zip(parts[::2], parts[1::2], strict=True):
        function = Function(name, text.splitlines())
        for blocks in function.innermost_loops(set(range(len(function.blocks)))):
            loop = Loop(name, [line for block in sorted(blocks) for line in function.blocks[block]])
            if loop.count(_MULTIPLICATION) >= MIN_MULTIPLICATIONS:
                yield loop


def demangle(name: str) -> str:
    text = subprocess.run(["c++filt", "-p", name], capture_output=True, text=True, check=True)
    return text.stdout.strip().replace("stoker::", "").replace("(anonymous namespace)::", "")


def main(directories: list[str]) -> int:
    problems = []
    for directory in map(Path, directories):
        paths = [each for name in CHECKED for each in sorted(directory.rglob(f"simd/{name}*.s"))]
        paths = [each for each in paths if PORTABLE not in each.parts]
        loops = [(path, loop) for path in paths for loop in hot_loops(path.read_text())]
        if not loops:
            problems.append(f"{directory} has no assembly with a hot loop.")
        for path, loop in loops:
            if count := loop.count(_SPILL):
                problems.append(f"{path}: {demangle(loop.function)} has {count} spills in a loop.")
        print(f"Checked {len(loops)} hot loops in {directory}.")
    print(*problems, sep="\n", end="\n" if problems else "")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
