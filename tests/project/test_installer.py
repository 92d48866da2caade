"""How the installer chooses a backend, and what it does when a build fails."""

import os
import shutil
import subprocess
import sys

import pytest

from cortexlite import graphics
from cortexlite.graphics import Card
from scripts.installer import install as installer
from scripts.installer.basics import ROOT, WINDOWS, Failure
from scripts.installer.choice import choose
from scripts.installer.environment import Environment
from scripts.installer.llama import BuildFailed, LlamaBuild, first_errors

NVIDIA, AMD, INTEL = Card("NVIDIA", "RTX"), Card("AMD", "Radeon"), Card("Intel", "Arc")


def install_for(backend):
    if WINDOWS:
        variable = "$env:CORTEXLITE_BACKEND"
        return rf'{variable}="{backend}"; scripts\install; {variable}=$null'
    return f"CORTEXLITE_BACKEND={backend} scripts/install"


@pytest.fixture
def has(monkeypatch):
    """Say which backends' toolchains are installed."""
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    return lambda *names: monkeypatch.setattr(graphics, "toolchain", lambda name: name in names)


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """One that looks made, with an empty cache, and in which cortexlite itself is not installed."""
    made = Environment(tmp_path / "venv")
    made.programs.mkdir(parents=True)
    made.python.touch()
    installer.Installed().save(made)
    monkeypatch.setenv("VENV", str(made.folder))
    monkeypatch.setattr("scripts.installer.llama.CACHE", tmp_path / "cache")
    monkeypatch.setattr(installer, "install_project", lambda *_: None)
    return made


@pytest.mark.parametrize(
    ("cards", "toolchains", "backend"),
    [
        ([], ["cuda", "vulkan"], "cpu"),
        ([Card("Apple", "M4")], [], "metal"),
        ([NVIDIA], ["cuda", "vulkan"], "cuda"),
        ([NVIDIA], ["vulkan"], "vulkan"),
        ([AMD], ["rocm", "vulkan"], "vulkan" if WINDOWS else "rocm"),
        ([AMD], ["cuda", "vulkan"], "vulkan"),
        ([INTEL], ["vulkan"], "vulkan"),
        ([AMD, NVIDIA], ["cuda", "rocm"], "cuda"),
    ],
)
def test_the_backend_follows_the_card_and_the_toolchain(has, cards, toolchains, backend):
    has(*toolchains)
    assert choose("auto", cards) == (backend, "")


def test_a_card_with_no_toolchain_gets_the_cpu_and_advice(has):
    has()
    backend, advice = choose("auto", [AMD])
    assert backend == "cpu"
    assert "Radeon" in advice and install_for("vulkan") in advice


def test_the_variable_overrides_the_choice_and_so_do_cmake_args(has, monkeypatch):
    has("cuda")
    assert choose("cpu", [NVIDIA]).backend == "cpu"
    with pytest.raises(Failure, match="CORTEXLITE_BACKEND is 'gpu'"):
        choose("gpu", [])
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_HIP=on")
    assert choose("auto", [NVIDIA]).backend == "rocm"


@pytest.mark.skipif(WINDOWS, reason="its file names have no colons")
def test_linux_cards_are_those_with_a_device_file_but_for_intels_integrated(tmp_path, monkeypatch):
    listed = [
        ("0000:00:02.0", "8086", True),
        ("0000:03:00.0", "1002", True),
        ("0000:04:00.0", "8086", True),
        ("0000:05:00.0", "10de", False),
        ("0000:06:00.0", "1af4", True),
    ]
    (files := tmp_path / "dev").mkdir()
    for number, (address, vendor, visible) in enumerate(listed):
        (device := tmp_path / address).mkdir()
        (device / "vendor").write_text(f"0x{vendor}\n")
        (device / "device").write_text("0xabcd\n")
        (node := tmp_path / f"renderD{number}").mkdir()
        (node / "device").symlink_to(device)
        if visible:
            (files / node.name).touch()
    monkeypatch.setattr(graphics, "_DRM", tmp_path)
    monkeypatch.setattr(graphics, "_DEVICE_FILES", files)
    monkeypatch.setenv("PATH", "")
    assert [card.name for card in graphics.cards()] == [
        "the AMD card 1002:abcd",
        "the Intel card 8086:abcd",
    ]


def test_windows_cards_are_the_pci_adapters_but_for_intels_integrated(monkeypatch):
    adapters = [
        (r"PCI\VEN_8086&DEV_46A6&SUBSYS_0B191028", "PCI-Bus 0, Gerät 2, Funktion 0"),
        (r"PCI\VEN_1002&DEV_73BF&SUBSYS_0E3A1002", "PCI bus 3, device 0, function 0"),
        (r"PCI\VEN_8086&DEV_56A0", "PCI bus 4, device 0, function 0"),
        (r"PCI\VEN_15AD&DEV_0405", "PCI bus 0, device 15, function 0"),
        ("RdpIdd_IndirectDisplay", ""),
    ]
    monkeypatch.setattr(graphics, "_windows_adapters", lambda: adapters)
    assert [card.name for card in graphics._from_windows()] == [
        "the AMD card 1002:73bf",
        "the Intel card 8086:56a0",
    ]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_build_that_has_vulkan_asks_for_the_driver_and_not_for_a_compile(monkeypatch, frozen):
    monkeypatch.setattr("sys.frozen", frozen, raising=False)
    monkeypatch.setattr(graphics, "cards", lambda: [AMD])
    (advice,) = graphics.unused_cards(["RPC", "CPU", "Vulkan"], [])
    assert "Radeon" in advice
    for text in (advice, graphics.why_no_gpu(["RPC", "CPU", "Vulkan"])):
        assert "its driver" in text and "BACKEND" not in text
    assert graphics.unused_cards(["Vulkan", "CPU"], ["Vulkan0"]) == []
    assert (install_for("cuda") in graphics.why_no_gpu(["RPC", "CPU"])) == (not frozen)


@pytest.mark.parametrize(("machine", "cards"), [("arm64", 1), ("x86_64", 0)])
def test_only_apple_silicon_counts_as_a_card(monkeypatch, machine, cards):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert len(graphics.cards()) == cards


def test_the_first_error_is_shown_and_not_a_flag_or_pips_summary():
    log = "[1/9] cc -Werror=return-type -o a.o\nx.cu:1:10: fatal error: nvml.h: No such file\n"
    assert first_errors(log + "\n" * 9 + "ERROR: Failed").startswith("  x.cu:1:10: fatal error")


def test_a_failed_gpu_build_falls_back_and_is_tried_again_only_on_request(
    environment, monkeypatch, capsys, has
):
    built = []

    def install(build, environment):
        built.append(build.backend)
        build.failure_note.parent.mkdir(parents=True, exist_ok=True)
        if build.backend == "cuda":
            raise BuildFailed("nvml.h is missing.")

    def run(variable=""):
        built.clear()
        monkeypatch.setenv("CORTEXLITE_BACKEND", variable)
        installer.install()
        return list(built)

    has("cuda")
    monkeypatch.setattr(graphics, "cards", lambda: [NVIDIA])
    monkeypatch.setattr(LlamaBuild, "install", install)
    assert run() == ["cuda", "cpu"]
    said = capsys.readouterr().err
    assert "nvml.h is missing" in said and f"again: {install_for('cuda')}" in said
    assert (run(), run("cuda"), run("vulkan"), run()) == ([], ["cuda", "cpu"], ["vulkan"], [])


@pytest.fixture
def wheels(tmp_path):
    (folder := tmp_path / "my wheels").mkdir()
    for name in ("llama_cpp_python-0.3.38", "cortexlite-1.0"):
        (folder / f"{name}-py3-none-any.whl").write_text(name)
    return folder


@pytest.fixture
def run(environment, monkeypatch):
    """Install with these variables, and return where llama.cpp came from, if it was installed."""
    sources = []
    monkeypatch.setattr(graphics, "cards", list)
    monkeypatch.setattr(LlamaBuild, "install", lambda *_: sources.append("a compile"))
    monkeypatch.setattr(
        installer, "install_wheel", lambda file, _: sources.append(file.read_text())
    )

    def install(wheels="", backend=""):
        monkeypatch.setenv("CORTEXLITE_WHEELS", str(wheels))
        monkeypatch.setenv("CORTEXLITE_BACKEND", backend)
        installer.install()
        return sources.pop() if sources else None

    return install


def test_prebuilt_wheels_are_used_until_a_backend_is_asked_for(run, wheels):
    assert (run(wheels), run(wheels)) == ("llama_cpp_python-0.3.38", None)
    next(wheels.glob("llama*")).write_text("a newer build")
    assert run(wheels) == "a newer build"
    shutil.rmtree(wheels)
    assert (run(), run(backend="auto"), run()) == (None, "a compile", None)


def test_a_folder_without_the_pinned_wheel_is_refused_and_changes_nothing(run, wheels):
    assert run() == "a compile"
    next(wheels.glob("llama*")).rename(wheels / "llama_cpp_python-0.3.1-py3-none-any.whl")
    with pytest.raises(Failure, match=r"should hold one llama_cpp_python-0.3.38-\*.whl"):
        run(wheels)
    assert run() is None


def test_wheels_that_do_not_load_are_not_kept(run, wheels, monkeypatch):
    monkeypatch.setattr(installer, "install_wheel", lambda *_: "GLIBC_2.99 not found")
    with pytest.raises(Failure, match=r"does not suit this machine:\n  GLIBC_2.99"):
        run(wheels)
    assert run() == "a compile"


def test_a_checkout_with_any_letters_is_found_in_any_locale(tmp_path):
    (checkout := tmp_path / "José's 模型").mkdir()
    (checkout / "found.py").touch()
    (tmp_path / "checkout.pth").write_text(installer.path_line(checkout), "ascii")
    code = "import site, sys; site.addsitedir(sys.argv[1]); import found"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_each_script_reaches_the_installer_and_returns_its_failure(tmp_path):
    env = os.environ | {"CORTEXLITE_BACKEND": "gpu", "PYTHON": sys.executable}
    env |= {"VENV": str(tmp_path / "venv")}
    for name in ("install", "run", "test", "wheels", "bundle"):
        script = ROOT / "scripts" / (f"{name}.cmd" if WINDOWS else name)
        result = subprocess.run([script], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.splitlines()[-1].startswith("Error: CORTEXLITE_BACKEND is 'gpu'")
    assert list(tmp_path.iterdir()) == []
