"""Counts the instructions that an AArch64 program runs under QEMU, and estimates their cycles.

The counts are exact for one thread. A basic block's cycles are llvm-mca's for that block repeated
alone, so they know nothing of caches, memory bandwidth or mispredicted branches.
"""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

LLVM_MC, LLVM_MCA = "llvm-mc-19", "llvm-mca-19"
FEATURES = "-mattr=+v8.2a,+dotprod,+i8mm,+fullfp16,+rcpc,+crypto"
INSTRUCTION_BYTES = 4
ITERATIONS = 20
HOT_SHARE = 0.9995  # of the instructions; the rest are charged a cycle each


class Block(NamedTuple):
    symbol: str
    code: bytes

    @property
    def instructions(self) -> int:
        return len(self.code) // INSTRUCTION_BYTES


def counter_plugin(folder: Path) -> Path:
    source, plugin = Path(__file__).with_name("arm_counter.c"), folder / "counter.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", plugin], check=True)
    return plugin


def trace(
    command: Sequence[str | Path],
    qemu_cpu: str,
    sysroot: Path,
    environment: Mapping[str, str] | None = None,
) -> list[Counter[Block]]:
    """How often each block ran, for each stretch between the program's calls of getppid()."""
    with tempfile.TemporaryDirectory() as scratch:
        plugin, log = counter_plugin(Path(scratch)), Path(scratch, "log")
        qemu = ["qemu-aarch64", "-cpu", qemu_cpu, "-seed", "1", "-L", sysroot]
        for name, value in (environment or {}).items():
            qemu += ["-E", f"{name}={value}"]
        subprocess.run([*qemu, "-plugin", f"{plugin},log={log}", *command], check=True)
        return [_basic_blocks(stretch) for stretch in log.read_text().split("mark\n")[:-1]]


def _basic_blocks(log: str) -> Counter[Block]:
    """QEMU also cuts a block at a page's end and at 512 instructions; this joins the pieces."""
    runs: Counter[tuple[int, Block]] = Counter()
    for address, count, _, symbol, code in map(str.split, log.splitlines()):
        runs[int(address), Block(symbol, bytes.fromhex(code))] += int(count)
    starting_at = dict(runs.keys())
    blocks: Counter[Block] = Counter()
    for address, block in sorted(runs):
        count, code = runs[address, block], block.code
        while count and not _ends_in_branch(code):
            rest = address + len(code), starting_at.get(address + len(code))
            if runs[rest] < count:
                break
            runs[rest] -= count
            code += rest[1].code
        blocks[Block(block.symbol, code)] += count
    return +blocks


def _ends_in_branch(code: bytes) -> bool:
    """Bits 28 to 26 of an instruction are 101 for branches, system calls and hints."""
    return int.from_bytes(code[-INSTRUCTION_BYTES:], "little") >> 26 & 0b111 == 0b101


def instructions(runs: Counter[Block]) -> int:
    return sum(count * block.instructions for block, count in runs.items())


def estimate_cycles(runs: Counter[Block], llvm_cpu: str) -> dict[Block, float]:
    """The cycles spent in each block, over all of its runs."""
    hot, left = [], HOT_SHARE * instructions(runs)
    for block in sorted(runs, key=lambda block: runs[block] * block.instructions, reverse=True):
        if left > 0:
            hot.append(block)
        left -= runs[block] * block.instructions
    each = dict(zip(hot, _cycles_of_one_pass(disassemble(hot), llvm_cpu), strict=True))
    return {block: count * each.get(block, block.instructions) for block, count in runs.items()}


def disassemble(blocks: Sequence[Block]) -> list[list[str]]:
    def words(block: Block) -> list[bytes]:
        starts = range(0, len(block.code), INSTRUCTION_BYTES)
        return [block.code[start : start + INSTRUCTION_BYTES] for start in starts]

    distinct = {word for block in blocks for word in words(block)}
    source = "\n".join(" ".join(map(hex, word)) for word in distinct)
    listing = _llvm([LLVM_MC, "-triple=aarch64", "--disassemble", "--show-encoding"], source)
    pairs = re.findall(r"^\t(.*?)\s*// (?:.*\n\s*// )?encoding: \[(.*)\]", listing, re.M)
    text = {bytes.fromhex(re.sub("0x|,", "", encoding)): line for line, encoding in pairs}
    return [[text.get(word, "nop") for word in words(block)] for block in blocks]


def _cycles_of_one_pass(listings: Sequence[Sequence[str]], llvm_cpu: str) -> list[float]:
    """The difference between two runs of llvm-mca, so that filling the pipeline is not counted."""
    source = "".join(
        "\n".join(["# LLVM-MCA-BEGIN", *lines, "# LLVM-MCA-END\n"]) for lines in listings
    )
    # llvm-mca charges 100 cycles for a call.
    source = re.sub(r"^(blr?|svc|mrs|msr)\b.*", "nop", source, flags=re.M)
    command = [LLVM_MCA, "-mtriple=aarch64", f"-mcpu={llvm_cpu}", "--all-views=0", "--summary-view"]
    command.append("--skip-unsupported-instructions=lack-sched")  # atomics, on the A53
    short, long = (
        re.findall(r"Total Cycles: +(\d+)", _llvm([*command, f"-iterations={count}"], source))
        for count in (ITERATIONS, 2 * ITERATIONS)
    )
    return [(int(b) - int(a)) / ITERATIONS for a, b in zip(short, long, strict=True)]


def _llvm(command: Sequence[str], source: str) -> str:
    done = subprocess.run(
        [*command, FEATURES], input=source, text=True, capture_output=True, check=True
    )
    return done.stdout
