"""What must hold of the wheels and of the bundle alike, on Linux and x86-64.

A module that imports these tests gives them `command`, which starts with a real executable, and
`folder`, which holds the product's files.
"""

import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from scripts.first_reply import ANSWER, QUESTION
from scripts.installer.basics import CACHE, ROOT
from tests.kit.server import CHAT, Running, cortexlite, user

SYSTEM = Path("/usr/lib/x86_64-linux-gnu")
BARE = {"PATH": "/nowhere", "PYTHONPATH": "", "CORTEXLITE_DEVICE": "auto"}


def serve(command, **env):
    return Running(CHAT, "--context=256", "--slots=1", command=command, env=BARE | env, cwd="/")


def mapped_after_a_reply(server):
    """The files that the worker has mapped, by name."""
    asked = {"model": CHAT, "messages": user(QUESTION), "temperature": 0, "max_tokens": 8}
    assert ANSWER in server.ask("chat/completions", **asked)["choices"][0]["message"]["content"]
    paths = (Path(region.path) for region in server.worker(CHAT).memory_maps())
    return {path.name: path for path in paths}


def modules(mapped):
    return set(re.findall(r"libggml-((?:cpu-|vulkan)\w*)\.so", " ".join(mapped)))


@pytest.fixture
def without_libraries(tmp_path):
    """The start of a command that sees a system with no Vulkan loader and no OpenMP."""
    (hidden := tmp_path / "hidden").mkdir()
    for file in [*SYSTEM.glob("libvulkan*"), *SYSTEM.glob("libgomp*")]:
        os.mknod(hidden / file.name, stat.S_IFCHR, 0)  # to overlayfs, a file that was deleted
    mount = f"{shutil.which('mount')} -t overlay none -o lowerdir={hidden}:{SYSTEM} {SYSTEM}"
    own_mounts = [shutil.which("unshare"), "--mount", "--map-root-user"]
    return [*own_mounts, "/bin/sh", "-c", f'{mount} && exec "$@"', "sh"]


@pytest.mark.usefixtures("starters")
class TestOnOtherMachines:
    def test_with_no_vulkan_loader_it_serves_on_our_kernels_and_says_nothing_of_that(
        self, command, folder, without_libraries
    ):
        with serve([*without_libraries, *command]) as server:
            mapped = mapped_after_a_reply(server)
            assert "vulkan" not in f"{server.log} {list(mapped)}".lower()
            assert re.search(r"on CPU.* and avx\w+ kernels", server.log)
        assert modules(mapped) & {"cpu-haswell", "cpu-icelake", "cpu-sapphirerapids"}
        assert all(path.is_relative_to(folder) for name, path in mapped.items() if "ggml" in name)

    def test_a_card_with_no_loader_gets_advice_on_its_driver(
        self, command, without_libraries, tmp_path
    ):
        (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA GeForce RTX 4060\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        env = BARE | {"PATH": str(tmp_path)}
        said = cortexlite("doctor", command=[*without_libraries, *command], env=env, cwd="/").stdout
        assert "built for Vulkan, which does not find NVIDIA GeForce RTX 4060" in said
        assert "libvulkan1" in said and "pip install" not in said

    def test_with_a_loader_and_no_driver_it_serves_on_the_cpu(self, command):
        assert (SYSTEM / "libvulkan.so.1").exists()
        with serve(command, VK_ICD_FILENAMES="/nowhere") as server:
            assert "vulkan" not in modules(mapped_after_a_reply(server))
            assert "on CPU" in server.log and "vulkan" not in server.log.lower()

    def test_with_a_driver_it_serves_on_that_device(self, command, folder):
        (driver,) = CACHE.glob("lavapipe/share/vulkan/icd.d/*")
        # llama.cpp passes over a software driver unless it is named.
        with serve(command, VK_ICD_FILENAMES=str(driver), GGML_VK_VISIBLE_DEVICES="0") as server:
            mapped = mapped_after_a_reply(server)
            assert f"Loaded {CHAT} on Vulkan0" in server.log
        assert "vulkan" in modules(mapped)
        (loader,) = (path for name, path in mapped.items() if name.startswith("libvulkan.so"))
        assert not loader.is_relative_to(folder)

    def test_it_serves_on_a_processor_with_no_avx(self, command, tmp_path):
        qemu = shutil.which("qemu-x86_64-static")
        source, preload = Path(__file__).with_name("emulated_children.cpp"), tmp_path / "exec.so"
        compile_it = ["c++", "-shared", "-fPIC", f'-DQEMU="{qemu}"', source, "-o", preload]
        subprocess.run(compile_it, check=True)
        env = {"QEMU_CPU": "Nehalem", "LD_PRELOAD": str(preload), "VK_ICD_FILENAMES": "/nowhere"}
        with serve([qemu, *command], **env) as server:
            server.http.timeout = 500
            assert modules(mapped_after_a_reply(server)) == {"cpu-x64"}
            assert server.worker(CHAT).exe() == qemu
            assert "lacks avx2" in server.log


def test_no_library_of_ours_names_a_folder_of_the_build(folder):
    libraries = [*folder.rglob("llama_cpp/lib/*"), *folder.rglob("worker/kernels/lib/*")]
    assert len(libraries) > 10
    folders = re.compile("|".join(map(re.escape, ["/tmp/pip-", "/tmp/tmp", str(CACHE), str(ROOT)])))
    assert [file for file in libraries if folders.search(file.read_text("latin-1"))] == []
