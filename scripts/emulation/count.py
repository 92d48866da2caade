"""Counts the instructions that our Arm products run, beside llama.cpp's, and models their cycles.

    python -m scripts.emulation.count Q4_K Q8_0

qemu logs each block of code that runs, and llvm-mca reads that trace. A product of half the rows
is subtracted, which leaves the cost of the rows alone. Memory is taken to be in the cache.
llama.cpp is built as for the wheels, with a module for each generation of processors.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from scripts.emulation.arm import Arm
from scripts.installer.portable import PortableBuild

SHAPES = ("2048:1", "256:32")  # depth and columns. llvm-mca is slow, so the products are small.
# llvm-mca's name for each core, and a processor of qemu's with the same instructions.
CORES = {"neoverse-n1": "neoverse-n1", "neoverse-v2": "max,sve128=on"}
LLVM = Path("/usr/lib/llvm-19/bin")  # Debian's llvm-19
_TARGET = ["--triple=aarch64", "--mattr=+v8.6a,+fullfp16,+sve2"]
_TRANSLATED = re.compile(rb"^IN:.*\n((?:0x.*\n)+)", re.MULTILINE)
_INSTRUCTION = re.compile(rb"^0x(\w+):\s+(\w{8})", re.MULTILINE)
_EXECUTED = re.compile(rb"^Trace [^[]*\[\w+/(\w+)/", re.MULTILINE)


def run_traced(arm: Arm, cases: list[str], log: Path, variables: dict[str, str]) -> dict:
    command = [*arm.command(), "-m", "scripts.emulation.traced_products", *cases]
    env = os.environ | arm.variables() | {"QEMU_LOG_FILENAME": str(log)} | variables
    return json.loads(subprocess.check_output(command, cwd=arm.checkout, env=env))


def disassembled(words: Iterable[bytes]) -> dict[bytes, str]:
    """Jumps become `nop`, since a trace is already straight."""
    words = list(words)
    source = "\n".join(" ".join(f"{byte:#x}" for byte in word) for word in words)
    listing = subprocess.check_output(
        [LLVM / "llvm-mc", "--disassemble", *_TARGET], input=source, text=True
    )
    lines = [line.strip() for line in listing.splitlines() if line.strip() not in ("", ".text")]
    jump = re.compile(r"(b|bl|blr|br|ret|b\.\w+|[ct]bn?z|adrp?)(\s|$)")
    return {w: "nop" if jump.match(text) else text for w, text in zip(words, lines, strict=True)}


def cycles(instructions: list[str], model: str) -> int:
    views = ["--iterations=1", "--instruction-info=false", "--resource-pressure=false"]
    views.append("--skip-unsupported-instructions=lack-sched")  # the few atomic ones
    command = [LLVM / "llvm-mca", "--mtriple=aarch64", _TARGET[1], f"--mcpu={model}", *views]
    report = subprocess.check_output(
        command, input="\n".join(instructions), text=True, stderr=subprocess.DEVNULL
    )
    return int(re.findall(r"Total Cycles:\s*(\d+)", report)[0])


def main(*kinds: str) -> None:
    (arm := Arm()).prepare()
    os.environ["CMAKE_ARGS"] = arm.cross_flag()
    wheel = PortableBuild("cpu").wheel(Path(sys.executable))
    with tempfile.TemporaryDirectory() as work:
        shutil.unpack_archive(wheel, work, "zip")
        for core, processor in CORES.items():
            variables = {"LLAMA_CPP_LIB_PATH": f"{work}/llama_cpp/lib", "QEMU_CPU": processor}
            print_table(arm, kinds, core, variables)


def print_table(arm: Arm, kinds: Iterable[str], model: str, variables: dict[str, str]) -> None:
    cases = [f"{kind}:{shape}" for kind in kinds for shape in SHAPES]
    with tempfile.TemporaryDirectory() as work:
        file = Path(work, "trace")
        code = run_traced(arm, [], file, variables)["code"]
        ranges = ",".join("0x" + span.replace("-", "..0x") for span in code)
        tracing = {"QEMU_LOG": "in_asm,exec,nochain", "QEMU_DFILTER": ranges}
        found = run_traced(arm, cases, file, variables | tracing)
        assert found["code"] == code, "the libraries moved between the two runs"
        log = file.read_bytes()
    blocks = {}
    for listing in _TRANSLATED.findall(log):
        addresses, words = zip(*_INSTRUCTION.findall(listing), strict=True)
        blocks[int(addresses[0], 16)] = [int(word, 16).to_bytes(4, "little") for word in words]
    text = disassembled({word for block in blocks.values() for word in block})

    def cost(start: int, end: int) -> tuple[int, int]:
        trace = [text[w] for at in _EXECUTED.findall(log[start:end]) for w in blocks[int(at, 16)]]
        return len(trace), cycles(trace, model)

    print(f"\n{found['set']}, for 256 multiply-adds. Each pair is ours, and then llama.cpp's.\n")
    print(f"| Weights | Columns | Instructions | Cycles on {model} | Our speed |\n{'|---' * 5}|")
    for case, sides in found["spans"].items():
        kind, depth, columns = case.split(":")
        units = found["rows"] * int(depth) * int(columns) / 256
        (own, own_cycles), (other, other_cycles) = (
            [(more - less) / units for less, more in zip(cost(*half), cost(*whole), strict=True)]
            for half, whole in sides
        )
        cells = f"{own:.1f}, {other:.1f} | {own_cycles:.1f}, {other_cycles:.1f}"
        print(f"| {kind} | {columns} | {cells} | {other_cycles / own_cycles:.2f}× |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["Q4_K", "Q6_K", "Q8_0", "Q4_0"])
