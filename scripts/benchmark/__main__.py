"""Races OpenAI-compatible servers in interleaved rounds, or times their starts."""

import secrets
import shlex
import subprocess
import sys
import time
from pathlib import Path
from random import Random
from statistics import median
from typing import Annotated

import httpx2
import numpy as np
import psutil
import typer
import workloads
from bars import draw

from cortexlite.pool.machine import default_threads

app = typer.Typer(rich_markup_mode=None, add_completion=False, no_args_is_help=True)
USUAL = {workload.__name__: workload for workload in workloads.THROUGHPUT + workloads.LATENCY}
ALL = USUAL | {workload.__name__: workload for workload in workloads.OTHER_MODELS}


@app.command()
def race(
    servers: Annotated[list[str], typer.Argument(metavar="NAME=URL[,EMBEDDING_URL]...")],
    model: str = "smollm2-135m",
    embedding_model: str = "all-minilm",
    rounds: int = 5,
    scale: Annotated[int, typer.Option(help="Multiply each workload's size.")] = 1,
    only: Annotated[str, typer.Option(help=f"Some of: {','.join(ALL)}")] = ",".join(USUAL),
    chart: Annotated[Path | None, typer.Option(help="Also draw the ratios in this SVG.")] = None,
):
    """Print median seconds, half the range, and each server's time over the first one's."""
    if unknown := set(only.split(",")) - ALL.keys():
        raise typer.BadParameter(f"no workload is named {min(unknown)}")
    targets = []
    for server in servers:
        name, _, urls = server.rpartition("=")
        bases = [url.rstrip("/").removesuffix("/v1") for url in urls.split(",")]
        targets.append(workloads.Target(name or urls, bases[0], bases[-1], model, embedding_model))
    for target in targets:  # a server's first request pays for its own set-up
        target.chat("Hello", max_tokens=4)
    names = [target.name for target in targets]
    print(f"| Workload | {' | '.join(names + [f'{name} ÷ {names[0]}' for name in names[1:]])} |")
    print("|---" * (2 * len(names)) + "|")
    rows = {}
    for workload in map(ALL.get, only.split(",")):
        titles = [line.strip() for line in workload.__doc__.splitlines()]
        seconds = np.empty((len(titles), len(targets), rounds))
        for turn in range(rounds):
            seed = secrets.randbits(64)
            for index in np.roll(range(len(targets)), -turn):
                time.sleep(0.3)  # idle threads spin for a moment, and would slow the next server
                seconds[:, index, turn] = workload(targets[index], Random(seed), scale)
        for title, times in zip(titles, seconds, strict=True):
            # Rounds share their text, so the ratio is taken within each round.
            rows[title] = np.median(times[1:] / times[0], axis=1).tolist()
            cells = [*map(summary, times), *(f"{ratio:.2f}×" for ratio in rows[title])]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
    if chart:
        chart.write_text(draw(rows, names), "utf-8")


@app.command()
def start(
    url: str,
    commands: Annotated[list[str], typer.Argument(metavar="COMMAND...")],
    model: str = "smollm2-135m",
    rounds: int = 5,
):
    """Run each COMMAND in turn, and print the time to its first reply at URL and its memory."""
    target = workloads.Target(url, url, url, model, "")
    seconds, memory = np.empty((2, len(commands), rounds))
    for turn in range(rounds):
        seed = secrets.randbits(64)
        for index in np.roll(range(len(commands)), -turn):
            seconds[index, turn], memory[index, turn] = one_start(commands[index], target, seed)
    print("| Command | First reply | Resident memory |\n|---|---|---|")
    for command, times, sizes in zip(commands, seconds, memory, strict=True):
        print(f"| `{command}` | {summary(times)} | {summary(sizes / 1e6, 'MB')} |")


@app.command()
def stand_ins(
    servers: Annotated[list[str], typer.Argument(metavar="NAME=COMMAND...")],
    rounds: int = 3,
    only: Annotated[str, typer.Option(help="Only the stand-ins whose name has this in it.")] = "",
    folder: Annotated[Path | None, typer.Option(help="Keep the files, of 10 GB, here.")] = None,
    busy: Annotated[bool, typer.Option("--busy", help="Keep one core busy meanwhile.")] = False,
    whole: Annotated[bool, typer.Option("--whole", help="Whole models, for a GPU: 40 GB.")] = False,
):
    """Race servers on the shapes of real models. Each command has {model} and {port} in it."""
    import stand_ins

    commands = dict(server.split("=", 1) for server in servers)
    stand_ins.race(commands, rounds, only, folder, busy=busy, whole=whole)


@app.command()
def kernels(
    kernels: str = "auto",
    threads: int = default_threads(),
    rounds: int = 5,
    only: Annotated[str, typer.Option(help="Only the rows that match this pattern.")] = "",
):
    """Print each kernel's rate, its share of the machine's peak, and its lead over llama.cpp's."""
    from kernels import operations

    operations(kernels, threads, rounds, only)


@app.command()
def steps(
    file: Path,
    kernels: str = "auto,llama",
    threads: int = default_threads(),
    rounds: int = 5,
    prompt: int = 512,
    chunk: Annotated[int, typer.Option(help="Prompt tokens in one step.")] = 256,
    rows: Annotated[list[int] | None, typer.Option(help="Also time steps this wide.")] = None,
):
    """Print the speed of a GGUF file's steps in a bare loop, with each set of kernels."""
    from kernels import steps

    steps(file, kernels.split(","), threads, rounds, prompt, chunk, rows or [])


Peer = Annotated[Path | None, typer.Option(help="A llama-server program, to compare with.")]


@app.command()
def placement(peer: Peer = None):
    """Print what is placed on virtual cards that are too small, and what a prompt uploads."""
    import offload

    offload.placement(peer)


@app.command()
def streams(
    peer: Peer = None,
    count: Annotated[list[int] | None, typer.Option(help="Streams at once.")] = None,
    tokens: int = 384,
    rounds: int = 5,
    real: Annotated[bool, typer.Option("--real", help="Use this machine's own GPU.")] = False,
):
    """Print tokens a second on a virtual card that takes no time, where only the host's is left."""
    import offload

    offload.streams(peer, count or [1, 8, 32], tokens, rounds, real=real)


@app.command()
def head_drafts(peer: Annotated[Path, typer.Argument(help="A llama-server program.")]):
    """Print how many of a tiny model's head's drafts equal those that llama-server makes."""
    import drafts

    drafts.compare(peer)


@app.command()
def head_speed(
    hits: Annotated[bool, typer.Option(help="Build the head so that it can hit.")] = False,
    quarter: Annotated[bool, typer.Option(help="A quarter of the layers and tokens.")] = False,
    prompt: int = 384,
    tokens: int = 128,
    temperature: float = 0.8,
    rounds: int = 5,
):
    """Print what a head costs or gains one stream, on a stand-in for Qwen3.5-4B."""
    import drafts

    drafts.speed(prompt, tokens, temperature, rounds, hits=hits, quarter=quarter)


@app.command()
def neighbours(only: Annotated[str, typer.Option(help="Only the rows that have this text.")] = ""):
    """Print how much longer a small chat takes beside the heaviest request of each kind."""
    import neighbours

    neighbours.report(only)


def one_start(command, target, seed):
    """Seconds to the first reply, and all its processes' bytes after a request for 8 choices."""
    began = time.perf_counter()
    quiet = subprocess.DEVNULL
    with psutil.Popen(shlex.split(command), stdout=quiet, stderr=quiet) as process:
        try:
            while not replies(target):
                if process.poll() is not None or time.perf_counter() - began > 300:
                    sys.exit(f"The server did not start: {command}")
                time.sleep(0.02)
            seconds = time.perf_counter() - began
            workloads.choices(target, Random(seed), 1)
            family = [process, *process.children(recursive=True)]
            return seconds, sum(member.memory_info().rss for member in family)
        finally:
            if process.poll() is None:
                process.terminate()


def replies(target):
    try:
        return bool(target.chat("Hello", max_tokens=1))
    except httpx2.HTTPError:
        return False


def summary(figures, unit="s"):
    middle = median(figures)
    digits = ".3g" if middle < 100 else ",.0f"
    return f"{middle:{digits}} {unit} ±{(max(figures) - min(figures)) / 2 / middle:.0%}"


app(prog_name="scripts/bench")
