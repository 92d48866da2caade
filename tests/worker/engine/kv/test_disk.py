import shutil
import stat
import tempfile
import threading
from random import Random

import numpy as np
import pytest

from cortexlite.worker.engine.kv import disk
from cortexlite.worker.engine.kv.checkpoints import Checkpoint, SavedPrefix
from cortexlite.worker.engine.kv.disk import CacheFolder
from tests.kit.fork import WINDOWS
from tests.kit.server import CHAT, Running, cortexlite, eventually, failure_line


def entry(seed):
    tokens, state = np.full(10, seed, np.int64), np.full(1000, seed, np.uint8)
    return SavedPrefix(tokens, Checkpoint(10, state), [Checkpoint(4, state[:50])])


def test_files_are_private_and_belong_to_their_settings(tmp_path):
    folder = tmp_path / "cache"
    (first := CacheFolder(folder, 10**6, "ours")).write(entry(1))
    first.wait()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600] or WINDOWS  # which has no modes
    assert CacheFolder(folder, 10**6, "other").entries() == []
    later = CacheFolder(folder, 10**6, "ours")
    read = later.read(*later.entries())
    assert (read.whole.state.tolist(), read.checkpoints[0].length) == ([1] * 1000, 4)


def test_the_oldest_files_make_room_and_no_other_file_is_touched(tmp_path):
    (tmp_path / "notes.kv").write_bytes(bytes(9000))
    folder = CacheFolder(tmp_path, 4000, "ours")
    for seed in range(6):
        folder.write(entry(seed))
    assert len(folder.entries()) == 3
    assert 5 in [found.keys[0] for found in folder.entries()]
    assert (tmp_path / "notes.kv").exists()


@pytest.mark.parametrize("cut", [False, True])
def test_a_file_with_any_damage_is_dropped(tmp_path, cut):
    folder = CacheFolder(tmp_path, 10**6, "ours")
    for at in range(0, 1200, 7):
        folder.write(written := entry(1))
        assert folder.entries()
        data = bytearray(written.file.read_bytes())
        data[at] ^= 1
        written.file.write_bytes(data[:at] if cut else data)
        for found in folder.entries():  # two requests may have chosen it before either reads it
            assert (folder.read(found), folder.read(found)) == (None, None)
        assert not written.file.exists()


def test_a_write_does_not_wait_for_the_disk_and_a_read_waits_for_the_write(tmp_path, monkeypatch):
    disk_answers, make_file = threading.Event(), tempfile.mkstemp
    folder = CacheFolder(tmp_path, 10**6, "ours")
    monkeypatch.setattr(tempfile, "mkstemp", lambda *a: disk_answers.wait(20) and make_file(*a))
    folder.write(written := entry(1))
    assert not written.file.exists()
    threading.Timer(0.05, disk_answers.set).start()
    assert folder.read(written).whole.state.tolist() == [1] * 1000


def test_writes_that_a_slow_disk_cannot_take_are_left_out_and_logged(tmp_path, monkeypatch, capsys):
    disk_answers, make_file = threading.Event(), tempfile.mkstemp
    folder = CacheFolder(tmp_path, 10**6, "ours")
    monkeypatch.setattr(tempfile, "mkstemp", lambda *a: disk_answers.wait(20) and make_file(*a))
    monkeypatch.setattr(disk, "_PENDING_BYTES", 4000)
    for seed in range(5):
        folder.write(entry(seed))
    disk_answers.set()
    assert sorted(found.keys[0] for found in folder.entries()) == [0, 1, 2]
    assert capsys.readouterr().err.count("the disk is still busy") == 2


def test_a_deleted_folder_is_made_again_and_a_failed_write_is_logged(llama, tmp_path):
    def leave(server, seed):
        prompt = Random(seed).choices(range(256), k=400)
        server.ask("completions", model="llama", prompt=prompt, max_tokens=1)

    cache = tmp_path / "cache"
    with Running(llama, "--context=512", "--cache-memory=0", "--cache-dir", cache) as server:
        leave(server, 0)
        cache.rmdir()
        leave(server, 1)
        eventually(lambda: list(cache.glob("*.kv")))
        shutil.rmtree(cache)
        cache.write_text("in the way")
        leave(server, 2)
        with pytest.raises(FileExistsError) as refusal:
            cache.mkdir()
        warning = f"llama: A prompt was not saved in {cache}: {refusal.value.strerror}."
        eventually(lambda: warning in server.log)


def test_a_folder_that_cannot_be_made_is_named(llama):
    result = cortexlite("serve", llama, "--port=0", "--cache-dir", llama / "inside")
    assert "--cache-dir" in failure_line(result)


def test_a_restored_prefix_gives_the_same_reply_to_the_last_bit(starters, tmp_path):
    prompts = [Random(seed).choices(range(1000, 9000), k=400) for seed in range(3)]
    options = (CHAT, "--context=1024", "--kv-cells=1024", "--cache-dir", tmp_path)

    def ask(server, prompt):
        body = {"model": CHAT, "prompt": prompt, "seed": 1, "logprobs": 1, "max_tokens": 4}
        reply = server.ask("completions", **body, ignore_eos=True)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with Running(*options) as server:
        expected = [(ask(server, prompt)[0], 399) for prompt in prompts]  # the last wraps around
        assert [ask(server, prompt) for prompt in prompts * 2] == expected * 2
        server.process.terminate()
        server.process.wait()
    with Running(*options) as server:
        assert [ask(server, prompt) for prompt in prompts[::-1]] == expected[::-1]
