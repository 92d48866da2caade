"""Installs a folder of wheels in a new environment with no compiler, and times its first reply.

    python -m scripts.first_reply dist/wheels

It fails unless the reply is right. The model's download is not timed, but its conversion is.
Other arguments go to `cortexlite serve`. It needs only the standard library.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from scripts.installer.environment import Environment

QUESTION, ANSWER = "What is the capital of France?", "Paris"


def bare_variables(environment: Environment, home: Path) -> dict[str, str]:
    """Those of a user who has no settings, and no programs but the environment's."""
    settings = ("CORTEXLITE_", "PIP_", "PYTHON", "LLAMA_", "CC", "CXX")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    own = {"PATH": environment.programs, "PIP_CONFIG_FILE": os.devnull, "CORTEXLITE_HOME": home}
    return kept | {name: str(value) for name, value in own.items()}


def install(wheels: Path, environment: Environment, env: dict[str, str]) -> None:
    subprocess.run([sys.executable, "-m", "venv", environment.folder], env=env, check=True)
    pip = [environment.program("pip"), "install", "--quiet", "--no-index", "--find-links", wheels]
    subprocess.run([*pip, "cortexlite"], env=env, check=True)


def ask(url: str, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": QUESTION}]}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body | {"temperature": 0, "max_tokens": 12}).encode(),
        {"content-type": "application/json"},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=600) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def first_reply(
    program: Path, model: str, options: list[str], env: dict[str, str]
) -> tuple[str, float]:
    """The reply, and the seconds to it from the server's start."""
    began = time.monotonic()
    command = [program, "serve", "--sidecar", "--port=0", *options, model]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env
    ) as server:
        try:
            if not (greeting := server.stdout.readline()):
                sys.exit("Error: The server did not start, as it says above.")
            return ask(json.loads(greeting)["url"], model), time.monotonic() - began
        finally:
            server.communicate(timeout=60)  # it exits when its stdin closes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("wheels", type=Path)
    parser.add_argument("--model", default="smollm2-360m")
    parser.add_argument("--venv", type=Path, help="where to install, if it is to be kept")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as work:
        environment = Environment(arguments.venv or Path(work, "venv"))
        env = bare_variables(environment, Path(work, "home"))
        began = time.monotonic()
        install(arguments.wheels, environment, env)
        installing = time.monotonic() - began

        # This fills the hub's cache. What it converts goes to a home that the server does not see.
        program = environment.program("cortexlite")
        elsewhere = env | {"CORTEXLITE_HOME": str(Path(work, "other home"))}
        subprocess.run([program, "pull", arguments.model], env=elsewhere, check=True)

        reply, serving = first_reply(program, arguments.model, options, env)
    if ANSWER not in reply:
        sys.exit(f"Error: To '{QUESTION}' it said: {reply}")
    print(reply)
    print(
        f"{installing + serving:.1f} s to the first reply: {installing:.1f} s to install, "
        f"and {serving:.1f} s to serve."
    )


if __name__ == "__main__":
    main()
