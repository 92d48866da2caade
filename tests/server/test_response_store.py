import json
import sqlite3
from contextlib import closing
from random import Random

import pytest

from cortexlite.ipc import limits
from cortexlite.ipc.errors import NotFound
from cortexlite.server.response_store import ResponseStore, Stored


def turn(number):
    items = [json.dumps({"content": f"{n} " * 300}).encode() for n in range(number + 1)]
    return Stored(b'{"turn": %d}' % number, items)


def test_a_conversation_takes_linear_space(tmp_path):
    store, sizes = ResponseStore(tmp_path / "r.sqlite3", 1), []
    for number in range(200):
        store.put(str(number), turn(number))
        sizes.append(store.path.stat().st_size)
    assert sizes[199] < 12 * sizes[19]


@pytest.mark.parametrize("seed", range(3))
def test_deleting_any_response_leaves_the_others_whole_and_nothing_else(tmp_path, seed):
    random, store, kept = Random(seed), ResponseStore(tmp_path / "r.sqlite3", 1), {}
    for name in map(str, range(30)):
        earlier = random.choice([*kept.values(), Stored(b"", [])]).input
        kept[name] = Stored(
            name.encode(), [*earlier[: random.randrange(9)], b"secret %d" % random.randrange(3)]
        )
        store.put(name, kept[name])
    for name in random.sample(list(kept), len(kept)):
        assert store.get(name, with_input=True) == kept[name]
        store.delete(name)
    assert b"secret" not in store.path.read_bytes()


def test_each_response_keeps_its_own_lifetime(tmp_path):
    long, short = (ResponseStore(tmp_path / "r.sqlite3", days) for days in (30, 0))
    short.put("first", turn(0))
    long.put("second", turn(1))
    assert short.get("second", with_input=True) == turn(1)
    with pytest.raises(NotFound):
        long.get("first")


def test_the_oldest_go_past_the_limit_on_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "STORED_BYTES", 500_000)
    store = ResponseStore(tmp_path / "r.sqlite3", 1)
    for number in range(40):
        store.put(str(number), Stored(bytes(50_000), [b"%d" % number]))
    assert store.path.stat().st_size < 600_000
    with closing(sqlite3.connect(store.path)) as db:
        assert [int(name) for (name,) in db.execute("SELECT id FROM replies")][-8:] == list(
            range(32, 40)
        )
