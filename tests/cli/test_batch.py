import json
import os
import signal
import subprocess
from itertools import pairwise
from operator import methodcaller

import pytest

from cortexlite.batch.input_file import InputFile
from tests.kit.fork import COMMAND, WINDOWS, spawn
from tests.kit.server import (
    CHAT,
    EMBEDDER,
    cortexlite,
    disk_fills_at,
    eventually,
    failure_line,
    user,
)


def request(name, url="completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": f"/v1/{url}", "body": body})


def results(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_each_kind_runs_and_each_bad_line_is_an_error_with_its_number(server, tmp_path):
    lines = [
        request(
            "chat",
            "chat/completions",
            model=CHAT,
            messages=user("What is the capital of France?"),
            temperature=0,
            max_tokens=12,
        ),
        "",
        request("text", model=CHAT, prompt="1, 2,", max_tokens=2.0),  # as pandas writes it
        "{not json",
        request("vector", "embeddings", model=EMBEDDER, input="a"),
        request("response", "responses", model=CHAT, input="Hi", max_output_tokens=2),
        request("pull", "models/pull", model=CHAT),
        request("refused", model=CHAT, prompt="a", n=0),
    ]
    (source := tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-8-sig", newline="")
    result = cortexlite("batch", source, "-o", out := tmp_path / "out.jsonl", env=server.env)
    assert "7 results, and 3 of them are errors" in result.stderr
    found = {line["custom_id"]: line for line in results(out)}
    assert "Paris" in found["chat"]["response"]["body"]["choices"][0]["message"]["content"]
    statuses = [
        found[name]["response"]["status_code"] for name in ("text", "vector", "response", "refused")
    ]
    assert statuses == [200, 200, 200, 400]
    assert [found[name]["error"]["line"] for name in (None, "pull")] == [4, 7]
    before = out.read_bytes()
    source.write_text("\n".join(filter(None, lines)) + "\n")  # the same requests, saved another way
    assert cortexlite("batch", source, "-o", out).returncode == 0
    source.write_text("\n".join(lines[1:]))
    assert "is not the output of" in failure_line(cortexlite("batch", source, "-o", out))
    assert "is not the output of" in failure_line(cortexlite("batch", source, "-o", source))
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (f"{request('a')}\n\n{request('a')}".encode(), "lines 1 and 3 both have the custom_id 'a'"),
        (request("a").encode("utf-16"), "Save it as UTF-8"),
        (f"[{request('a')}]".encode(), "one request on each line"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_before_any_work(tmp_path, content, said):
    (source := tmp_path / "in.jsonl").write_bytes(content)
    assert said in failure_line(cortexlite("batch", source, "-o", tmp_path / "out.jsonl"))
    assert not (tmp_path / "out.jsonl").exists()


def test_after_each_kind_of_interruption_every_request_has_one_line(tiny_folder, tmp_path):
    names = [str(number) for number in range(500)]
    lines = [request(name, model="llama", prompt=name, max_tokens=20) for name in names]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    arguments = [
        "batch",
        source,
        "-o",
        out := tmp_path / "out.jsonl",
        "--models-dir",
        tiny_folder,
        "--threads=1",
    ]
    out.touch()
    if not WINDOWS:
        assert "disk is full" in failure_line(cortexlite(*arguments, **disk_fills_at(20_000)))
    for interrupt in (methodcaller("send_signal", signal.SIGINT), methodcaller("kill")):
        size = out.stat().st_size
        with spawn([*COMMAND, *arguments]) as process:
            eventually(lambda size=size: out.stat().st_size > size)
            interrupt(process)
    assert len(results(out)) < 500
    os.truncate(out, out.stat().st_size - 9)
    assert cortexlite(*arguments).returncode == 0
    assert sorted(line["custom_id"] for line in results(out)) == sorted(names)


def test_requests_that_share_a_prefix_run_together(tmp_path):
    lines = [request(str(n), model="m", prompt=f"{n % 5} " * 200 + str(n)) for n in range(50)]
    (path := tmp_path / "in.jsonl").write_text("\n".join(lines))
    with InputFile(path) as source:
        order = [int(found.custom_id) % 5 for found in source.remaining()]
    assert sum(a != b for a, b in pairwise(order)) == 4


def test_a_line_with_half_an_emoji_runs_as_it_would_over_http(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(request("a", model="m", prompt="cut \ud83e"))
    with InputFile(path) as source:
        (found,) = source.remaining()
    assert json.loads(found.body) == {"model": "m", "prompt": "cut \ufffd"}


def test_a_workers_death_costs_no_line(lab, tmp_path):
    lines = [
        request(str(n), model="gemma3", prompt=str(n), max_tokens=100, ignore_eos=True)
        for n in range(80)
    ]
    (source := tmp_path / "in.jsonl").write_text("\n".join(lines))
    command = [*COMMAND, "batch", source, "-o", out := tmp_path / "out.jsonl"]
    with subprocess.Popen(command, env=os.environ | lab.env) as process:
        eventually(lambda: (lab.card("gemma3")["worker"] or {}).get("requests", 0) > 10)
        lab.worker("gemma3").kill()
    assert process.returncode == 0
    assert [line["response"]["status_code"] for line in results(out)] == [200] * 80


def test_a_model_that_cannot_be_served_spends_no_line(llama, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(request("a", model="m", prompt="Hi", max_tokens=1))
    (folder := tmp_path / "models").mkdir()
    command = ["batch", source, "-o", out := tmp_path / "out.jsonl", "--models-dir", folder]
    (folder / "m.gguf").write_bytes(llama.read_bytes().replace(b"llama", b"ZZZZZ"))
    assert "architecture 'ZZZZZ'" in failure_line(cortexlite(*command))
    (folder / "m.gguf").write_bytes(llama.read_bytes())
    cortexlite(*command)
    assert [line["response"]["status_code"] for line in results(out)] == [200]
