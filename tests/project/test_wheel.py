import subprocess
import sys
import zipfile

import pytest

from cortexlite.worker.kernels.library import runnable
from scripts import build_kernels
from scripts.installer.basics import Failure
from scripts.installer.release import require_kernels
from tests.kit.server import ROOT, Running

LIBRARIES = "cortexlite/worker/kernels/lib"
# In place of the kernels, which take minutes. Each compile adds a line to a file.
PROJECT = """
cmake_minimum_required(VERSION 3.21)
project(small CXX)
add_library(small MODULE src/small.cpp)
add_custom_command(TARGET small POST_BUILD
                   COMMAND ${CMAKE_COMMAND} -E echo once >> "$ENV{COMPILES}")
install(TARGETS small DESTINATION .)
"""


def test_a_wheel_made_from_the_sdist_serves_with_its_kernels(llama, tmp_path):
    """The install has left the kernels in the cache."""
    build = [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(build, check=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target"]
    subprocess.run([*pip, tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    env = {"PYTHONPATH": str(tmp_path / "site")}
    command = list((tmp_path / "site/bin").glob("cortexlite*"))
    best = runnable()[0]
    with Running(llama, f"--kernels={best}", env=env, command=command, cwd=tmp_path) as server:
        assert server.chat("llama", "Hi", max_tokens=2)[0]["finish"]
        assert all(server.http.get(path).is_success for path in ("/", "/docs", "/static/api.js"))
        assert f"and {best} kernels" in server.log
    assert b"--kv-cache" in subprocess.check_output([*command, "help", "memory"], env=env)
    where = [sys.executable, "-c", "import cortexlite; print(cortexlite.__file__)"]
    assert subprocess.check_output(where, env=env, cwd=tmp_path, text=True).startswith(
        str(tmp_path)
    )


@pytest.fixture
def source(tmp_path, monkeypatch):
    (tmp_path / "source/src").mkdir(parents=True)
    (tmp_path / "source/CMakeLists.txt").write_text(PROJECT)
    (tmp_path / "source/src/small.cpp").write_text("int one() { return 1; }")
    monkeypatch.setattr(build_kernels, "SOURCE", tmp_path / "source")
    monkeypatch.setattr(build_kernels, "CACHE", tmp_path / "cache")
    monkeypatch.setenv("COMPILES", str(tmp_path / "compiles"))
    monkeypatch.delenv("KERNELS_WERROR", raising=False)
    return tmp_path / "source"


@pytest.fixture
def compiles(source, tmp_path):
    """Build, and say whether that compiled."""

    def build():
        (tmp_path / "compiles").write_text("")
        assert build_kernels.build(tmp_path / "lib") is None
        assert any((tmp_path / "lib").glob("*small.*"))
        return "once" in (tmp_path / "compiles").read_text()

    return build


def test_kernels_compile_again_only_for_other_sources_or_flags(source, compiles, monkeypatch):
    assert (compiles(), compiles()) == (True, False)
    (source / "src/small.cpp").write_text("int two() { return 2; }")
    assert compiles()
    monkeypatch.setenv("CXXFLAGS", "-DOTHER")
    assert compiles()


def test_a_build_that_allowed_warnings_does_not_stand_in_for_a_strict_one(compiles, monkeypatch):
    assert compiles()
    monkeypatch.setenv("KERNELS_WERROR", "1")
    assert (compiles(), compiles()) == (True, False)


def test_a_wheels_kernels_are_taken_only_for_the_same_sources(source, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr(f"{LIBRARIES}/prebuilt.so", "")
        for name in ("CMakeLists.txt", "src/small.cpp"):
            wheel.write(source / name, f"cortexlite/worker/kernels/{name}")
    monkeypatch.setenv("KERNELS_WHEEL", str(tmp_path / "a.whl"))
    monkeypatch.setattr("platform.machine", lambda: "s390x")
    assert build_kernels.build(tmp_path / "lib") is None
    assert [file.name for file in (tmp_path / "lib").iterdir()] == ["prebuilt.so"]
    (source / "src/small.cpp").write_text("int two() { return 2; }")
    assert "this is s390x" in build_kernels.build(tmp_path / "lib")


def test_a_release_wheel_without_kernels_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.writestr(f"{LIBRARIES}/unbuilt.txt", "they did not compile")
    with pytest.raises(Failure, match="no CPU kernels, because they did not compile"):
        require_kernels(tmp_path / "a.whl")
