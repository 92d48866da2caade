from contextlib import suppress
from random import Random

import pytest

from cortexlite.ipc.errors import CortexliteError
from cortexlite.ipc.loading import LoadOptions
from cortexlite.models.model import Model
from cortexlite.pool.sizing import describe_load
from tests.kit.server import cortexlite, failure_line


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: b"<html>Sign in</html>", "not a GGUF file"),
        (lambda data: b"", "not a GGUF file"),
        (lambda data: data[:900], "cut short"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-100], "cut short"),
        (lambda data: data.replace(b"llama", b"vicua"), "the architecture 'vicua'"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"), "blk.1.ffn_up"),
    ],
)
def test_a_damaged_file_says_what_is_wrong(llama, lab, new_path, damage, said):
    (path := new_path()).write_bytes(damage(llama.read_bytes()))
    assert said in failure_line(cortexlite("serve", path, "--port=0"))
    assert said in lab.refused("completions", model=path.stem, prompt="a").message
    assert "llama" in [model.id for model in lab.openai.models.list()]
    path.unlink()


def test_no_damage_to_a_header_raises_anything_unexpected(llama, tmp_path):
    original, planned = llama.read_bytes()[:6000], 0
    for seed in range(400):
        random, data = Random(seed), bytearray(original)
        data[random.choice([*range(200), *range(3600, 6000)])] = random.randrange(256)
        with (path := tmp_path / f"{seed}.gguf").open("wb") as file:
            file.write(data)
            file.truncate(llama.stat().st_size)
        with suppress(CortexliteError):
            planned += bool(describe_load(Model("m", (path,)), LoadOptions(1), 10**10))
    assert 0 < planned < 400
