"""The wheels that scripts/wheels has made. `scripts/platforms wheels` runs this."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import httpx2
import pytest

from cortexlite.local_http import PLAIN_HTTP
from scripts.installer import prebuilt
from scripts.installer.basics import ROOT
from tests.kit.server import CHAT
from tests.platforms.shipped import (  # noqa: F401
    TestOnOtherMachines,
    test_no_library_of_ours_names_a_folder_of_the_build,
    without_libraries,
)

WHEELS = ROOT / "dist/wheels"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An environment that had no compiler, and has given a right reply."""
    venv = tmp_path_factory.mktemp("wheels") / "an environment"
    script = [sys.executable, "-m", "scripts.first_reply", WHEELS, "--model", CHAT, "--venv", venv]
    subprocess.run([*script, "--threads=1"], cwd=ROOT, check=True)
    return venv


@pytest.fixture(scope="module")
def command(folder):
    return [folder / "bin/python", folder / "bin/cortexlite"]


def test_ours_suit_any_python_and_say_which_glibc_they_need():
    for wheel in prebuilt.found_in(WHEELS):
        assert re.search(r"-py3-none-manylinux\w+_x86_64\.", wheel.name)


def test_the_binding_holds_each_library_once_with_its_licences():
    with zipfile.ZipFile(prebuilt.found_in(WHEELS).llama) as wheel:
        names = wheel.namelist()
    assert all(name.startswith("llama_cpp") for name in names)
    kept = ("x64", "sandybridge", "haswell", "icelake", "sapphirerapids")
    ggml = ("ggml", "ggml-base", "ggml-rpc", "ggml-vulkan", *(f"ggml-cpu-{name}" for name in kept))
    assert set(re.findall(r"llama_cpp/lib/(\S+)", " ".join(names))) == {
        f"lib{name}.so" for name in ("llama", "mtmd", *ggml)
    }
    assert {"llama_cpp/licences/LICENSE", "llama_cpp/licences/libgomp/LICENSE"} <= set(names)


def test_a_checkout_serves_from_them_with_no_compiler(llama, tmp_path):
    checkout, programs = tmp_path / "a checkout", tmp_path / "bin"
    unbuilt = shutil.ignore_patterns(".*", "dist", "lib", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=unbuilt)
    programs.mkdir()
    for name in ("bash", "dirname"):
        (programs / name).symlink_to(shutil.which(name))
    env = {"PATH": str(programs), "PYTHON": sys.executable, "CORTEXLITE_WHEELS": str(WHEELS)}
    env |= {"PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [checkout / "scripts/run", "--sidecar", "--port=0", "--kernels=avx2", llama]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | env, cwd="/", **pipes) as server:
        url = json.loads(server.stdout.readline())["url"]
        asked = {"model": "llama", "prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
        reply = httpx2.post(f"{url}/v1/completions", json=asked, timeout=120, **PLAIN_HTTP)
        assert reply.json()["usage"]["completion_tokens"] == 2
        server.communicate(timeout=60)
    assert server.returncode == 0
