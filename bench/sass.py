"""Reads NVIDIA machine code, as nvdisasm prints it."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

_MMA = re.compile(r"[HQ]G?MMA|UTC\w*MMA")


class Instruction(NamedTuple):
    mnemonic: str
    operands: str
    successors: tuple[int, ...]


def parse(text: str) -> list[Instruction]:
    lines: list[tuple[str, ...]] = []
    labels = {}
    for line in text.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(lines)
        elif found := re.search(r"/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([A-Z][\w.]*)(.*);", line):
            lines.append(found.groups())
    code = []
    for following, (predicate, mnemonic, operands) in enumerate(lines, 1):
        jump = re.search(r"`\((\.L_x_\d+)\)", operands) if mnemonic.startswith("BRA") else None
        leaves = not predicate and (mnemonic == "EXIT" or (jump is not None and "," not in operands))
        successors = [following] * (not leaves) + ([labels[jump[1]]] if jump else [])
        code.append(Instruction(mnemonic, operands.strip(), tuple(each for each in successors if each < len(lines))))
    return code


def main_loop(code: Sequence[Instruction]) -> tuple[str, ...]:
    """The shortest way from the first MMA back to it, or nothing if that is in no loop.

    A flattened loop holds its prologue and its epilogue too, behind branches that most steps take. Other branches
    skip the last steps' loads, so the way must pass each kind of load that feeds shared memory.
    """
    start = next((i for i, each in enumerate(code) if _MMA.match(each.mnemonic)), None)
    if start is None:
        return ()
    kinds = frozenset(each.mnemonic.partition(".")[0] for each in code) & {"UTMALDG", "LDGSTS"}
    queue: collections.deque[tuple[int, frozenset[str], tuple[int, ...]]] = collections.deque([(start, kinds, ())])
    seen = set()
    while queue:
        place, missing, way = queue.popleft()
        if place == start and way and not missing:
            return tuple(f"{code[i].mnemonic} {code[i].operands}" for i in way)
        if (place, missing) not in seen:
            seen.add((place, missing))
            missing -= {code[place].mnemonic.partition(".")[0]}
            queue.extend((following, missing, (*way, place)) for following in code[place].successors)
    return ()
