"""A real `cortexlite serve` process, and ways to talk to it."""

import json
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import httpx2
import openai
import psutil
import pytest
from openai.types import Completion, CreateEmbeddingResponse, ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from cortexlite.local_http import PLAIN_HTTP
from tests.kit import fork
from tests.kit.fork import WINDOWS

ROOT = Path(__file__).parents[2]
CHAT, EMBEDDER, RERANKER = "smollm2-135m", "all-minilm", "ms-marco-minilm"
REFERENCE = json.loads((ROOT / "tests/reference.json").read_text("utf-8"))
KILLED = "status 15" if WINDOWS else "signal 9"  # how a process that psutil kills has ended

_BODIES = {
    "chat/completions": TypeAdapter(ChatCompletion),
    "completions": TypeAdapter(Completion),
    "embeddings": TypeAdapter(CreateEmbeddingResponse),
    "responses": TypeAdapter(Response),
}
_EVENTS = {
    "chat/completions": TypeAdapter(ChatCompletionChunk),
    "responses": TypeAdapter(ResponseStreamEvent),
}


def posix_only(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


def cortexlite(*arguments, env=None, stdin="", **options):
    """Run a command to its end."""
    with ExitStack() as stack:
        streams = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
        streams[0].write(stdin.encode() if isinstance(stdin, str) else stdin)
        streams[0].seek(0)
        process = fork.start(arguments, env or {}, streams, **options)
        stack.callback(process.kill)
        status = process.wait(300)
        for stream in streams:
            stream.seek(0)
        out, errors = (stream.read().decode() for stream in streams[1:])
    return subprocess.CompletedProcess(arguments, status, out, errors)


def failure_line(result):
    """The one line that an expected failure prints."""
    assert result.returncode != 0
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("Error: ")]
    assert "Traceback" not in result.stderr
    return line


def disk_fills_at(size):
    """Options for a child process whose writes fail past this many bytes of any file."""
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    return {"preexec_fn": partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size, size))}


def with_limits(**values):
    """Options for a server that has other limits, so that a test need not wait out the real one."""
    return {"preexec_fn": partial(fork.set_limits, values)}


def with_prices(prices, names):
    """Options for a server that takes these models' steps to cost this, and does not time them."""
    return {"preexec_fn": partial(fork.fix_prices, prices, names)}


def held_in(function, gate):
    """Options for a server in which `function` makes the file `gate`, and waits until it goes."""
    return {"preexec_fn": partial(fork.hold_in, function, gate)}


def with_a_bug_in(function):
    """Options for a server in which each call of `function` raises."""
    return {"preexec_fn": partial(fork.break_function, function)}


def eventually(check, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.03)
    return result


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children(pid, recursive=False):
    """Without the programs that Windows starts for a console."""
    found = []
    for child in psutil.Process(pid).children(recursive):
        with suppress(psutil.Error):  # it has just ended
            if not (WINDOWS and "conhost.exe" in child.cmdline()[0]):
                found.append(child)
    return found


def user(text):
    return [{"role": "user", "content": text}]


def begin(server, path, body, cut=0):
    """Send a request, but for its last bytes, on a connection that reads nothing."""
    data = json.dumps(body).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(server.address)
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(data)}\r\n\r\n"
    with suppress(ConnectionError):
        connection.sendall(head.encode() + data[: len(data) - cut])
    return connection


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text[:500]
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(error, strict=True)


class Log:
    """A file that a process writes, and that a test reads meanwhile."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._path = Path(self._folder.name, "log")
        self.file = self._path.open("wb")

    def read(self):
        return self._path.read_text("utf-8")

    def close(self):
        self.file.close()
        self._folder.cleanup()


class Running:
    def __init__(self, *arguments, env=None, key=None, **options):
        self._log = Log()
        (its_stdin, self.stdin), (self.stdout, its_stdout) = _pipe(), _pipe()
        with its_stdin, its_stdout:
            self.process = fork.start(
                ["serve", "--sidecar", "--port=0", *arguments],
                {"CORTEXLITE_API_KEY": key or ""} | (env or {}),
                (its_stdin, its_stdout, self._log.file),
                **options,
            )
        self.greeting = json.loads(self.stdout.readline() or "null")
        assert self.greeting, self.log
        self.url = self.greeting["url"]
        self.address = ("127.0.0.1", int(self.url.rpartition(":")[2]))
        self.http = httpx2.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=120,
            limits=httpx2.Limits(max_connections=None),
            **PLAIN_HTTP,
        )
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "x",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(**PLAIN_HTTP),
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.openai.close()
        self.process.kill()
        self.process.wait()
        for stream in (self.stdin, self.stdout, self._log):
            stream.close()

    @property
    def log(self):
        return self._log.read()

    def post(self, path, /, **body):
        return self.http.post(f"/v1/{path}", json=body)

    def ask(self, path, /, **body):
        """A 200's body, checked strictly against the `openai` package's type for it."""
        reply = self.post(path, **body)
        assert reply.status_code == 200, reply.text
        # OpenAI's own replies break its types in these two cases.
        if path in _BODIES and not body.get("echo") and body.get("encoding_format") != "base64":
            _BODIES[path].validate_json(reply.content, strict=True)
        return reply.json()

    def refused(self, path, status=400, /, **body):
        return error_of(self.post(path, **body), status)

    def stream(self, path, /, **body):
        """A stream's events, checked as `ask` checks a body."""
        reply = self.post(path, stream=True, **body)
        assert reply.status_code == 200, reply.text
        assert reply.headers["content-type"].startswith("text/event-stream")
        data = [line[6:] for line in reply.content.split(b"\n") if line.startswith(b"data: ")]
        if path != "responses":
            assert data.pop() == b"[DONE]"
        for event in data if path in _EVENTS else ():
            _EVENTS[path].validate_json(event, strict=True)
        return [json.loads(event) for event in data]

    def choices(self, path, /, **body):
        """Each choice's parts. The request is sent blocking and streamed, and both must agree."""
        body = {"seed": 1} | body
        blocking = _fold(self.ask(path, **body)["choices"])
        assert blocking == _fold(c for event in self.stream(path, **body) for c in event["choices"])
        return blocking

    def complete(self, model, prompt, **body):
        return self.choices("completions", model=model, prompt=prompt, **body)

    def chat(self, model, text, **body):
        messages = user(text) if isinstance(text, str) else text
        return self.choices("chat/completions", model=model, messages=messages, **body)

    def prompt_of(self, model, messages, **body):
        """The text that a model is shown for a conversation."""
        tokens = self.ask("tokenize", model=model, messages=messages, **body)["tokens"]
        return self.ask("detokenize", model=model, tokens=tokens)["prompt"]

    @property
    def env(self):
        """For a command that should find this server."""
        return {"CORTEXLITE_PORT": str(self.address[1])}

    def loaded(self):
        return {card["id"] for card in self.http.get("/v1/models").json()["data"] if card["loaded"]}

    def card(self, model):
        return self.http.get(f"/v1/models/{model}").raise_for_status().json()

    def worker(self, model):
        """In a Windows venv, the process that the server starts is the worker's launcher."""
        started = psutil.Process(self.card(model)["worker"]["pid"])
        return (children(started.pid) or [started])[0] if WINDOWS else started

    def workers(self):
        return children(self.process.pid)

    def metric(self, name, model):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
            if sample.name == f"cortexlite_{name}" and sample.labels["model"] == model
        )


def _pipe():
    reading, writing = os.pipe()
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb")


def _fold(pieces):
    choices = {}
    for piece in pieces:
        empty = {"text": "", "reasoning": "", "calls": [], "finish": None}
        choice = choices.setdefault(piece["index"], empty)
        assert choice["finish"] is None, "a chunk came after its choice had finished"
        message = piece.get("message") or piece.get("delta") or {"content": piece.get("text")}
        choice["text"] += message.get("content") or ""
        choice["reasoning"] += message.get("reasoning_content") or ""
        choice["finish"] = piece["finish_reason"]
        for call in message.get("tool_calls") or []:
            if "id" in call:
                choice["calls"].append([call["function"]["name"], ""])
            else:
                assert "name" not in call["function"]
            assert call.get("index", -1) in (-1, len(choice["calls"]) - 1)
            choice["calls"][-1][1] += call["function"]["arguments"]
    return [choices[index] for index in range(len(choices))]
