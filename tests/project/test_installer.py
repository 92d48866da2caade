"""How the installer chooses a backend, and what it does when a build fails."""

import sys
from pathlib import Path

import pytest

from cortexlite import graphics
from cortexlite.graphics import Card
from scripts.installer import __main__ as installer
from scripts.installer.choice import choose
from scripts.installer.llama import BuildFailed, LlamaBuild, first_errors

NVIDIA, AMD, INTEL = Card("NVIDIA", "RTX"), Card("AMD", "Radeon"), Card("Intel", "Arc")


@pytest.fixture
def has(monkeypatch):
    """Say which backends' toolchains are installed."""
    monkeypatch.delenv("CMAKE_ARGS", raising=False)
    return lambda *names: monkeypatch.setattr(graphics, "toolchain", lambda name: name in names)


@pytest.mark.parametrize(
    ("cards", "toolchains", "backend"),
    [
        ([], ["cuda", "vulkan"], "cpu"),
        ([Card("Apple", "M4")], [], "metal"),
        ([NVIDIA], ["cuda", "vulkan"], "cuda"),
        ([NVIDIA], ["vulkan"], "vulkan"),
        ([AMD], ["rocm", "vulkan"], "rocm"),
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
    assert "Radeon" in advice and "CORTEXLITE_BACKEND=vulkan scripts/install" in advice


def test_the_variable_overrides_the_choice_and_so_do_cmake_args(has, monkeypatch):
    has("cuda")
    assert choose("cpu", [NVIDIA]).backend == "cpu"
    with pytest.raises(ValueError, match="CORTEXLITE_BACKEND is 'gpu'"):
        choose("gpu", [])
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_HIP=on")
    assert choose("auto", [NVIDIA]).backend == "rocm"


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


@pytest.mark.parametrize(("machine", "cards"), [("arm64", 1), ("x86_64", 0)])
def test_only_apple_silicon_counts_as_a_card(monkeypatch, machine, cards):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert len(graphics.cards()) == cards


def test_the_first_error_is_shown_and_not_a_flag_or_pips_summary():
    log = "[1/9] cc -Werror=return-type -o a.o\nx.cu:1:10: fatal error: nvml.h: No such file\n"
    assert first_errors(log + "\n" * 9 + "ERROR: Failed").startswith("  x.cu:1:10: fatal error")


def test_a_failed_gpu_build_falls_back_and_is_tried_again_only_on_request(
    tmp_path, monkeypatch, capsys, has
):
    built = []

    def install(build, python):
        built.append(build.backend)
        build.failure_note.parent.mkdir(parents=True, exist_ok=True)
        if build.backend == "cuda":
            raise BuildFailed("nvml.h is missing.")

    def run(variable=""):
        built.clear()
        monkeypatch.setenv("CORTEXLITE_BACKEND", variable)
        installer.main()
        return list(built)

    has("cuda")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(graphics, "cards", lambda: [NVIDIA])
    monkeypatch.setattr(LlamaBuild, "install", install)
    monkeypatch.setattr(installer, "RECORD", tmp_path / "installed.json")
    monkeypatch.setattr(installer, "PYTHON", Path(sys.executable))
    monkeypatch.setattr(installer, "install_project", lambda extra: None)
    assert run() == ["cuda", "cpu"]
    said = capsys.readouterr().err
    assert "nvml.h is missing" in said and "again: CORTEXLITE_BACKEND=cuda scripts/install" in said
    assert (run(), run("cuda"), run("vulkan"), run()) == ([], ["cuda", "cpu"], ["vulkan"], [])
