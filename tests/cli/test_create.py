"""Models of the user's own: `create`, quantising, and Ollama's create and copy."""

import json
import shutil
from functools import partial

import ollama
import pytest

from cortexlite.models.gguf.header import read_header
from tests.kit import tiny
from tests.kit.checkpoints import checkpoint
from tests.kit.fork import WINDOWS
from tests.kit.server import CHAT, Running, cortexlite, disk_fills_at, failure_line, user


@pytest.fixture
def run(hub):
    def command(*arguments, **options):
        result = cortexlite(*arguments, env=hub.env, **options)
        assert result.returncode == 0, result.stderr
        return result

    return command


@pytest.fixture
def refused(hub):
    return lambda *arguments, **options: failure_line(
        cortexlite(*arguments, env=hub.env, **options)
    )


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "home").mkdir()
    return folder


def shown(run, name):
    return json.loads(run("show", name, "--json").stdout)


def weights(home):
    return sorted(file.name for file in home.rglob("*") if file.suffix in (".gguf", ".part"))


def test_real_weights_are_quantised_and_still_answer(starters):
    system = "Answer in one short sentence."
    made = cortexlite("create", "small", "--from", CHAT, "-q", "q4_k_m", "--system", system)
    assert "Quantising" in made.stderr and "It has its own weights" in made.stdout
    facts = json.loads(cortexlite("show", "small", "--json").stdout)
    assert (facts["quantisation"], facts["system"]) == ("Q4_K_M", system)
    assert facts["sampling"]["top_p"] == 0.9 and facts["size"] < 110e6  # Q8_0 has 145 MB
    assert (
        "Paris" in cortexlite("run", "small", "What is France's capital?", "--temperature=0").stdout
    )
    assert "freed 106 MB" in cortexlite("rm", "small").stdout


def test_a_model_made_from_a_checkpoint_outlives_it_and_leaves_nothing(run, home, tmp_path):
    checkpoint(tune := tmp_path / "tune", word="Ahoy")
    run("create", "mine", "--from", tune, "--quantize=Q4_0", "--set=max-tokens=2")
    shutil.rmtree(tune)
    run("create", "mine:latest", "--from=mine", "--system=Be kind.")  # which amends it
    assert weights(home) == ["Q4_0.gguf"] and run("run", "mine", "?").stdout == "Ahoy\n"
    assert shown(run, "mine")["max_tokens"] == 2
    assert "cortexlite rm mine" in run("doctor").stdout
    checkpoint(tune, word="Aye")
    run("create", "mine", "--from", tune)
    assert weights(home) == ["Q8_0.gguf"] and "system" not in shown(run, "mine")
    run("rm", "mine")
    assert not (home / "created").exists()
    assert (home / "models.toml").read_text("utf-8") == "version = 1\n"


def test_a_path_is_that_path_whatever_the_catalog_has_of_its_name(run, refused, hub, tmp_path):
    for word in ("Ahoy", "Aye"):
        run("create", "tune", "--from", checkpoint(tmp_path / "tune", word=word))
        assert run("run", "tune", "?").stdout == f"{word}\n"
    run("create", "backup", "--from=tune")
    assert "source of backup" in refused("create", "tune", "--from", tmp_path / "tune")
    run("create", "x", "--from", tiny.scripted(tmp_path / "qwen3-4b.gguf", ["Filed"]))
    run("create", "created", "--from=x")  # which is also a folder of the home
    run("create", "y", "--from=created")
    assert run("run", "y", "?").stdout == "Filed\n"
    run("add", checkpoint(tmp_path / "added"))
    run("create", "z", "--from=added")
    assert "source of z" in refused("rm", "added")


def test_a_new_name_shares_its_sources_worker_and_changes_nothing_of_it(run, refused, hub, llama):
    hub.repos = {"acme/a": {"m.gguf": llama.read_bytes()}}
    with Running(env=hub.env) as server:
        create = partial(cortexlite, "create", env=hub.env | server.env)
        assert "shares the weights" in create("pirate", "--from=acme/a", "--system=Arr").stdout
        assert "where it lies" in create("filed", "--from", llama, "--set", "stop=END").stdout
        assert "Arr" in server.prompt_of("pirate", user("Hi"))
        assert "Arr" not in server.prompt_of("acme/a", user("Hi"))
        assert server.worker("pirate") == server.worker("acme/a")
    assert [name for name, _ in hub.fetched] == ["m.gguf"]
    assert "is the source of pirate" in refused("rm", "acme/a")
    run("rm", "pirate", "filed")
    run("rm", "acme/a")
    assert llama.exists()


def test_a_modelfile_makes_a_model_and_flags_come_over_it(run, tmp_path):
    model = tiny.seeing(tmp_path / "eyes")
    text = f"FROM eyes/{model.name}\nSYSTEM Hi\nPARAMETER top_k 5\nPARAMETER num_thread 2\n"
    (file := tmp_path / "Modelfile").write_text(text)
    made = run("create", "me/eyes:v2", "-f", file, "--temperature=0", "--context=99", "-q", "Q8_0")
    assert "line 4: PARAMETER num_thread is left out" in made.stderr
    shutil.rmtree(model.parent)
    run("create", "second", "--from=me/eyes:v2", "--set=aliases=gpt-4o")
    run("rm", "me/eyes:v2")
    facts = shown(run, "gpt-4o")
    assert (facts["system"], facts["context"], facts["quantisation"]) == ("Hi", 99, "Q8_0")
    assert facts["sampling"] == {"temperature": 0, "top_k": 5} and "vision" in facts["capabilities"]


def test_a_create_that_fails_says_why_and_changes_nothing(run, refused, home, llama):
    (catalog := home / "models.toml").write_text(f"# Mine\n[models.own]\nsource = '{llama}'\n")
    run("create", "four", "--from=own", "-q", "Q4_0")
    run("create", "child", "--from=four")
    before = catalog.read_bytes()
    for arguments, cause in {
        ("own", "--from=four"): "which 'create' did not make",
        ("a b", "--from=own"): "cannot be a model's name",
        ("x", "--from=own", "-q", "Q4_K"): "Did you mean 'Q4_K_S'?",
        ("x", "--from=four", "-q", "Q2_K"): "is Q4_0 already",
        ("x", "--from=own", "--set=sistem=Hi"): "Did you mean 'system'?",
        ("x", "--from=own", "--set=top_p=7", "-q", "Q4_0"): "top_p",
        ("x", "--from=own", "--set=aliases=own"): "already means own",
        ("x", "--from=own", "--set=adapter=./none.gguf"): "is no GGUF file",
        ("x", "--from=./none.gguf"): "There is no file",
        ("four", "--from=child"): "source of child",
    }.items():
        assert cause in refused("create", *arguments)
    if not WINDOWS:
        full = refused("create", "x", "--from=own", "-q", "Q8_0", **disk_fills_at(20_000))
        assert "The disk is full" in full
    assert "four is the source of child" in refused("rm", "four")
    assert (catalog.read_bytes(), weights(home)) == (before, ["Q4_0.gguf"])
    catalog.write_bytes(before.replace(b"[models.four]", b"[models.four"))
    assert "nothing to free" in run("clean", "unnamed").stdout
    catalog.write_text("")
    run("clean", "unnamed")
    assert weights(home) == []


def test_a_pull_quantises_a_checkpoint_and_the_bare_repo_keeps_its_type(run, hub, home, tmp_path):
    checkpoint(folder := tmp_path / "tune")
    hub.repos = {"acme/tune": {file.name: file.read_bytes() for file in folder.iterdir()}}
    run("pull", "acme/tune")
    pulled = json.loads(run("pull", "acme/tune:q4_k_m", "--json").stdout)
    assert read_header(home / pulled["files"][0]).quantisation == "Q4_K_M"
    assert shown(run, "acme/tune")["quantisation"] == "Q8_0"
    assert run("run", "acme/tune:Q4_K_M", "?", "--max-tokens=1").stdout == "Hi\n"
    run("rm", "acme/tune:Q4_K_M")
    assert weights(home) == ["Q8_0.gguf"]


def test_another_architecture_gets_the_commands_of_llama_cpps_converter(refused, hub, tmp_path):
    checkpoint(folder := tmp_path / "My Tune", architectures=["Qwen3ForCausalLM"])
    hub.repos = {"acme/Q3": {file.name: file.read_bytes() for file in folder.iterdir()}}
    quoted = f'"{folder}"' if WINDOWS else f"'{folder}'"
    local = refused("create", "x", "--from", folder)
    assert f"convert_hf_to_gguf.py {quoted} --outfile my-tune.gguf" in local
    assert local.endswith("cortexlite create my-tune --from my-tune.gguf --quantize Q4_K_M")
    assert "convert_hf_to_gguf.py --remote acme/Q3 --outfile q3.gguf" in refused("pull", "acme/Q3")


def test_the_ollama_client_creates_copies_and_deletes_and_names_no_path(hub, home, llama, tmp_path):
    secret = tiny.random_model(tmp_path / "secret.gguf")
    with Running(llama, env=hub.env) as server:
        client = ollama.Client(server.url, trust_env=False)
        parameters = {"temperature": 0.5, "stop": ["END"], "num_thread": 4}
        steps = client.create(
            "mine", from_="llama", system="Arr", parameters=parameters, quantize="q8_0", stream=True
        )
        *_, last, end = steps
        assert (last.status, last.completed, end.status) == (
            "quantising llama",
            last.total,
            "success",
        )
        assert client.copy("mine:latest", "twin:v2").status == "success"
        assert client.show("twin:v2").details.quantization_level == "Q8_0"
        assert "Arr" in server.prompt_of("twin:v2", user("Hi"))
        assert client.chat("twin:v2", user("Hi"), options={"num_predict": 1}).eval_count == 1
        for body, status in (
            ({"from": str(secret)}, 404),
            ({"from": "llama", "model": "created/../../secret.gguf/"}, 400),
            ({"from": "llama", "model": "llama:latest"}, 400),
            ({"modelfile": f"FROM {secret}"}, 400),
            ({"from": "llama", "adapters": {"a.gguf": "sha256:00"}}, 400),
            ({"from": "llama", "template": str(secret)}, 400),
            ({"from": "llama", "parameters": {"seed": 1}}, 400),
        ):
            assert server.post("api/create", **{"model": "x"} | body).status_code == status
        with pytest.raises(ollama.ResponseError, match="source of twin:v2"):
            client.delete("mine")
        client.delete("twin:v2")
        client.delete("mine")
        assert [model.model for model in client.list().models] == ["llama:latest"]
    assert weights(home) == []
