"""Mutated inputs to our own parsers. Each must give a result or a clear error.

A few hundred run each time. FUZZ_SECONDS=600 goes on for that long with each, from the same seeds.
"""

import json
import os
import re
import time
from contextlib import suppress
from copy import deepcopy
from itertools import chain, count
from random import Random

import pytest

from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.jobs import Constraint, Tool
from cortexlite.ipc.loading import LoadOptions
from cortexlite.models.gguf.header import role_of
from cortexlite.models.model import Model
from cortexlite.pool.sizing import describe_load
from cortexlite.protocols.ollama.models import ShowRequest, show_response
from tests.kit import tiny
from tests.worker.constraints.test_enforce import AWKWARD
from tests.worker.toolcalls.test_families import CALLS, TOOLS, names, reply_of, speakers  # noqa: F401
from tests.worker.toolcalls.test_formats import PROPERTIES, Speaker, parse

SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
pytestmark = pytest.mark.timeout(SECONDS + 300)


def fuzz(attempt, least, found=()):
    """`attempt` takes a random source, and a list for what it should be remembered by.

    The seeds in `found` have failed before.
    """
    failures, end = {}, time.monotonic() + SECONDS
    for seed in chain(found, count()):
        if seed >= least and seed not in found and time.monotonic() > end:
            break
        try:
            attempt(Random(seed), given := [])
        except Exception as error:
            last = error.__traceback__
            while last.tb_next:
                last = last.tb_next
            place = last.tb_frame.f_code.co_name, last.tb_lineno, type(error).__name__
            failures.setdefault(place, f"seed {seed}: {error!r:.200} on {given!r:.900}")
    print(f"{seed} inputs")
    assert not failures, "\n".join(f"{place} {text}" for place, text in failures.items())


def test_gguf_headers(tmp_path):
    files = [tiny.random_model(tmp_path / f"{kind}.gguf", kind) for kind in ("llama", "lfm2")]
    seeds = [(file.read_bytes()[:6500], file.stat().st_size) for file in files]
    numbers, serial = (
        [0, 1, 6, 8, 9, 12, 255, 2**31, 2**32 - 1, 2**63, 2**64 - 1, 0x7FC00000],
        count(),
    )

    def attempt(random, given):
        original, size = random.choice(seeds)
        data = bytearray(original)
        # Where a key or a tensor's name ends, its type and its value follow.
        fields = [
            0,
            4,
            8,
            16,
            *(found.end() for found in re.finditer(rb"[a-z][a-z0-9_.]{8,}", original)),
        ]
        for _ in range(random.randint(1, 3)):
            at = random.choice(fields) + random.choice([-1, 0, 0, 4, 4, 8, 12, 20])
            new = random.choice(
                [
                    random.randbytes(1),
                    random.choice(numbers).to_bytes(8, "little")[: random.choice([4, 8])],
                ]
            )
            data[at : at + len(new)] = new
            given.append((at, new))
        with (path := tmp_path / f"{next(serial)}.bin").open("wb") as file:
            file.write(data)
            file.truncate(random.choice([size] * 9 + [random.randrange(7000)]))
        with suppress(CortexliteError):
            model = Model("m", (path,))
            assert role_of(path)
            assert describe_load(model, LoadOptions(1), 10**10).context > 0
            assert (
                model.settings
                and model.capabilities
                and show_response(ShowRequest(verbose=True), model, 1)
            )
        path.unlink()

    fuzz(attempt, 500)


def test_tool_formats(names, samples, tmp_path):  # noqa: F811
    chosen, seeds = names if SECONDS else names[::8], {}
    for _, speaker in speakers(chosen, samples, tmp_path, False):
        if speaker.template.format.family not in seeds:
            pieces = re.findall(r"<[^<>]*>|\w+|.", reply_of(speaker, CALLS[:1]), re.DOTALL)
            seeds[speaker.template.format.family] = speaker.prompt(tools=TOOLS)[0], pieces[:150]

    def attempt(random, given):
        parser, pieces = seeds[family := random.choice(list(seeds))]
        pieces = pieces[:]
        for _ in range(random.randint(1, 4)):
            start = random.randrange(len(pieces) + 1)
            other = random.choice(
                [pieces, pieces, random.choice(list(seeds.values()))[1], list("\\\"'{}[]\n\0é🦙")]
            )
            taken = other[random.randrange(len(other) + 1) :][: random.choice([0, 1, 2, 9])]
            pieces[start : start + random.choice([0, 1, 3, 99])] = taken * random.choice(
                [1] * 30 + [1200]
            )
        given += [family, text := "".join(pieces)]
        assert parse(parser, pieces) == parse(parser, [text])

    fuzz(attempt, 500)


def test_schemas(samples, tmp_path):
    kinds = ("Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "google-gemma-4-31B-it", "LFM2.5-Instruct")
    models = [Speaker(name, samples, tmp_path) for name in kinds]
    parts = [*PROPERTIES.values(), *(schema for schema, _, _ in AWKWARD.values())]
    keywords = "type enum const anyOf oneOf allOf items prefixItems properties required $ref $defs"
    keywords += " additionalProperties patternProperties pattern format minimum exclusiveMaximum"
    keywords += " multipleOf minLength maxLength minItems maxItems nullable default description"
    values = [None, True, False, 0, -1, 2.5, 10**30, 1e300, "", "#", "#/properties/a", "#/$defs/a"]
    values += [
        "string",
        "object",
        "array",
        "date",
        "(",
        r"\d+",
        '"\n',
        [],
        {},
        ["a"],
        ["string", "null"],
    ]

    def containers(value):
        inner = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        )
        return [value] * isinstance(value, dict) + [
            found for one in inner for found in containers(one)
        ]

    def attempt(random, given):
        schema = {
            "type": "object",
            "properties": {key: deepcopy(random.choice(parts)) for key in "ab"},
        }
        for _ in range(random.randint(1, 4)):
            part = random.choice(parts)
            value = random.choice(
                [
                    random.choice(values),
                    random.choice(values),
                    part,
                    [part, random.choice(values)],
                    {"a": part},
                ]
            )
            random.choice(containers(schema))[random.choice(keywords.split())] = deepcopy(value)
        speaker, mode = random.choice(models), random.choice(["output", "strict", "loose"])
        given += [speaker.kind, mode, json.dumps(schema)]
        with suppress(*[CortexliteError] * (mode != "loose")):  # a loose tool never costs a request
            if mode == "output":
                speaker.prompt(Constraint("json", schema, "response_format"), tools=())
            else:
                speaker.prompt(tools=[Tool("f", "", schema | {"type": "object"}, mode == "strict")])

    fuzz(attempt, 300, found=(614, 14834))
