"""The command line and a running server have one idea of what is installed and loaded."""

import json
import shutil
import signal

import openai
import pytest

from cortexlite import Server, ServerError
from tests.kit import tiny
from tests.kit.checkpoints import checkpoint
from tests.kit.fork import WINDOWS
from tests.kit.server import Running, cortexlite, eventually, failure_line, gone, user


def ids(server):
    return [card.id for card in server.openai.models.list()]


def write_catalog(hub, text):
    (home := hub.cache.parent / "home").mkdir(exist_ok=True)
    (home / "models.toml").write_text(text)


def test_commands_go_through_the_server(hub, llama, tmp_path):
    hub.repos["acme/m"] = {"m.gguf": tiny.scripted(tmp_path / "m.gguf", ["Hi"]).read_bytes()}
    write_catalog(hub, "[models.mine]\nsource = 'acme/m'")
    with Running(llama, env=hub.env) as server:
        env = hub.env | server.env
        pulled = cortexlite("pull", "mine", env=env)
        assert "download of 3 MB. It needs about" in pulled.stderr
        assert "3 MB on disk" in pulled.stdout
        assert server.ask("models/pull", model="acme/m", stream=False)["model"] == "mine"
        assert ids(server) == ["llama", "mine"]
        assert cortexlite("stop", "mine", env=env).stdout == "mine was not loaded\n"
        assert cortexlite("run", "mine", "?", env=env).stdout == "Hi\n"
        assert server.complete("acme/m", "?")
        assert len(server.workers()) == 2
        llama_row, own_row = cortexlite("ps", env=env).stdout.splitlines()[1:]
        assert (llama_row.endswith("never"), own_row.endswith("in 5 min")) == (True, True)
        worker = server.worker("mine")
        assert "Deleted mine" in cortexlite("rm", "mine", env=env).stdout
        assert gone(worker.pid)
        assert ids(server) == ["llama"]


def test_edits_reach_the_server_and_a_broken_one_changes_nothing(hub, tmp_path):
    path = tiny.scripted(tmp_path / "m.gguf", "BCDE")
    base = f"[models.base]\nsource = '{path}'\nstop = 'E'\n"
    write_catalog(hub, base)
    with Running("base", "@installed", env=hub.env) as server:
        assert server.chat("base", "a")[0]["text"] == "BCD"
        write_catalog(
            hub,
            base + "context = 64\nidle_timeout = 1000\nkv_cache = 'q8_0'\ngpu_layers = 0\n"
            "[models.pirate]\nsource = 'base'\naliases = ['gpt-4o']\nsystem = 'ARR'\nmax_tokens = "
            "2\n"
            "truncate = true\nchat_template_kwargs = { x = 'SET' }\n"
            f"template = '''{{{{ x }}}}{tiny.TEMPLATE}'''",
        )
        assert server.prompt_of("GPT-4o", user("a")).startswith("<s>SET<|turn|>system\nARR")
        assert server.worker("pirate") == server.worker("base")
        server.ask("models/stop", model="base")
        long = [*user("a" * 99), {"role": "assistant", "content": "b"}, *user("a")]
        assert server.chat("pirate", long)[0]["text"] == "BC"
        assert server.chat("pirate", long, max_tokens=-1)[0]["text"] == "BCD"
        assert (
            server.refused("chat/completions", model="base", messages=long).code
            == "context_length_exceeded"
        )
        assert 900 < server.card("base")["worker"]["unloads_in"] <= 1000
        assert "no files of its own" in failure_line(cortexlite("rm", "pirate", env=hub.env))
        text = (tmp_path / "home/models.toml").read_text()
        write_catalog(hub, text.replace("gpu_layers", "gpu"))
        eventually(lambda: "last good settings are in use" in server.log)
        assert "gpu_layers" in server.http.get("/v1/library").json()["catalog_problem"]
        assert server.chat("pirate", "a")
        if not WINDOWS:
            server.process.send_signal(signal.SIGHUP)
            eventually(lambda: server.log.count("last good settings are in use") == 2)
        assert server.http.get("/health").is_success


def test_add_uses_a_file_in_place_and_rm_leaves_it(hub, llama, tmp_path):
    file = shutil.copy(llama, tmp_path / "My Model é.gguf")
    assert "cortexlite add" in failure_line(cortexlite("pull", file, env=hub.env))
    (catalog := tmp_path / "home/models.toml").parent.mkdir(exist_ok=True)
    catalog.write_text("[models.taken]\nsource = 'acme/absent'")
    assert "already" in failure_line(cortexlite("add", file, "--name=Taken", env=hub.env))
    catalog.unlink()
    assert "not a GGUF" in failure_line(cortexlite("add", __file__, env=hub.env))
    with Running(llama, env=hub.env) as server:
        cortexlite("add", file, "--name=mine", env=hub.env | server.env)
        assert server.complete("mine", "a")
    assert [
        model["name"] for model in json.loads(cortexlite("ls", "--json", env=hub.env).stdout)
    ] == ["mine"]
    assert "left" in cortexlite("rm", "mine", env=hub.env).stdout
    assert (file.exists(), cortexlite("ls", "--json", env=hub.env).stdout) == (True, "[]\n")


def test_an_app_adds_a_file_through_its_sidecar(hub, llama, tmp_path, monkeypatch):
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    with Server() as server:
        with pytest.raises(ServerError, match="no file"):
            server.add("missing.gguf")
        odd = tmp_path / "caf\udce9.gguf"
        if not WINDOWS:  # whose names are text, not bytes
            with pytest.raises(ServerError, match="not UTF-8"):
                server.add(shutil.copy(llama, odd))
        with pytest.raises(ServerError, match="cannot be a model's name"):
            server.add(llama, odd.stem)
        assert server.add(checkpoint(tmp_path / "tune")) == "tune"
        assert server.add(llama, "opened") == "opened"
        client = openai.OpenAI(base_url=server.url, api_key="none")
        assert client.completions.create(model="opened", prompt="a").choices


def test_every_line_to_the_sidecar_gets_one_answer(hub, llama):
    good = json.dumps({"add": str(llama)}).encode()
    lines = {
        b"": "cannot be read",
        b"hello": "cannot be read",
        b"\xff": "utf-8",
        b"[" * 60_000: "cannot be read",
        b"[]": "Expected `object`",
        b"{}": "`add`",
        b'{"add": 7}': "Expected `str`",
        b'{"add": "a\\u0000b"}': "no file",
        b'{"add": "\\ud800"}': "no file",
        b'{"add": "~nobody-at-all/a"}': "no file",
        b'{"add": "%b"}' % (b"a" * 300): "no file",
        b'{"add": "%b"}' % (b"a" * 200_000): "longer than",
        good.replace(b"}", b', "nmae": "a"}'): "Did you mean 'name'",
        good.replace(b"}", b', "name": ""}'): "cannot be a model's name",
    }
    with Running(env=hub.env) as server:
        server.stdin.write(b"\n".join([*lines, b"\xef\xbb\xbf" + good + b"\r\n"]))
        server.stdin.flush()
        for said in lines.values():
            assert said in json.loads(server.stdout.readline())["error"]
        assert json.loads(server.stdout.readline()) == {"model": "llama"}
        server.stdin.write(b"\n" * 5000)  # more answers than a pipe holds, and nobody reads them
        server.stdin.flush()
        assert ids(server) == ["llama"]
        server.stdin.close()
        assert server.process.wait(30) == 0


def test_the_log_has_speeds_and_reasons_and_no_prompt(new_path, lab):
    template = "{{ raise_exception(messages[0].content) }}"
    name = tiny.random_model(new_path(), metadata={"tokenizer.chat_template": template}).stem

    def line(reply):
        found = eventually(
            lambda: [own for own in lab.log.splitlines() if reply.headers["x-request-id"] in own]
        )
        return found[0]

    assert "completion_per_second=" in line(lab.post("completions", model=name, prompt="abc"))
    assert (
        lab.metric("prompt_seconds_total", name) > 0 < lab.metric("completion_seconds_total", name)
    )
    for body, said in (
        ({"messages": user("my secret")}, "template"),
        ({"messages": [{"role": "user", "content": [{"type": "my secret"}]}]}, "content[0]"),
        (
            {"messages": user("a"), "tool_choice": {"type": "function", "name": "my 'secret' one"}},
            "tool_choice",
        ),
        ({"messages": user("a"), "model": "absent"}, "There is no model"),
    ):
        logged = line(lab.post("chat/completions", **{"model": name} | body))
        assert f"model={body.get('model', name)} " in logged
        assert said in logged
    assert "secret" not in lab.log


def test_a_changed_source_frees_its_worker_and_a_missing_draft_is_named(hub, tiny_folder):
    entry = f"[models.m]\nsource = '{tiny_folder}/{{}}.gguf'\n"
    write_catalog(hub, entry.format("llama"))
    with Running("m", env=hub.env) as server:
        worker = server.worker("m")
        write_catalog(hub, entry.format("mamba") + "draft = 'smollm2-135m'")
        eventually(lambda: gone(worker.pid))
        (found,) = server.http.get("/v1/library").json()["problems"]
        assert "cortexlite pull m" in found["problem"]
