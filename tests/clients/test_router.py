import shlex
import socket
import subprocess
from contextlib import ExitStack, suppress

import openai

from tests.kit.examples import examples
from tests.kit.server import Running, eventually, posix_only, user

pytestmark = posix_only("vllm-router has no build for Windows")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def test_replicas_behind_vllm_router_keep_the_api_and_outlive_each_other(llama):
    with ExitStack() as stack:
        replicas = [stack.enter_context(Running(llama, "--threads=1", key="k")) for _ in range(2)]
        recipe = examples("docs/deploy.md", "sh", heading="Replicas")[0].replace("\\\n", "")
        command = recipe[recipe.index("vllm-router --") :].replace("$KEY", "k")
        for name, replica in zip(("10.0.0.1", "10.0.0.2"), replicas, strict=True):
            command = command.replace(f"http://{name}:3928", replica.url)
        port = free_port()
        command = command.replace("30000", str(port)) + f" --prometheus-port {free_port()}"
        router = stack.enter_context(subprocess.Popen(shlex.split(command)))
        stack.callback(router.kill)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="k", max_retries=0)

        def complete(**options):
            return client.completions.create(model="llama", max_tokens=2, echo=True, **options)

        def answers():
            with suppress(openai.APIError):
                return complete(prompt="a")

        def served():
            return [r.metric("time_to_first_token_seconds_count", "llama") for r in replicas]

        eventually(answers, 60)
        choices = complete(prompt=["a", "b"], n=2).choices
        assert [choice.text[0] for choice in choices] == list("aabb")
        chunks = client.chat.completions.create(
            model="llama", messages=user("a"), n=3, max_tokens=2, stream=True
        )
        assert sum(bool(chunk.choices[0].finish_reason) for chunk in chunks) == 3
        before = served()
        for ending in "abcd":
            complete(prompt="The same long opening. " * 9 + ending)
        gained = [now - then for now, then in zip(served(), before, strict=True)]
        assert sorted(gained) == [0, 4]
        replicas[gained.index(4)].process.kill()
        for ending in "efgh":
            assert complete(prompt="The same long opening. " * 9 + ending).choices
