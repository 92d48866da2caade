"""Records what llama-server says of the tiny model that hears, for tests/server/test_audio.py.

python -m scripts.make_audio_reference PATH/llama-server > tests/audio-reference.json
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).with_name("benchmark")))

import launch
import workloads

from tests.kit import audio

reference = {}
for architecture in audio.COMPARED_MODELS:
    with tempfile.TemporaryDirectory() as folder:
        file = audio.hearing(Path(folder, "ears"), architecture)
        command = [sys.argv[1], "--model", file, "--mmproj", file.with_name("mmproj-F32.gguf")]
        with launch.serving([*command, "--port", "{port}"], file) as url:
            for name, clips in audio.COMPARED.items():
                body = audio.compared_request(clips()) | {"cache_prompt": False}
                reply = workloads.CLIENT.post(f"{url}/v1/chat/completions", json=body)
                reference[f"{architecture}, {name}"] = audio.scores(reply.raise_for_status().json())
print(
    "{",
    ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in reference.items()),
    "}",
    sep="\n",
)
