import re
import subprocess
import tomllib

from cortexlite.worker.kernels.library import FOLDER, PINNED_BINDING
from tests.kit.server import ROOT

HEADER = FOLDER.parent / "src/ggml.h"
FIELDS = {
    ("Tensor", "ggml_tensor"): "type ne nb op op_params flags src view_src view_offs data extra",
    ("CustomParams", "ggml_custom_op_params"): "fun n_tasks userdata",
    ("Graph", "ggml_cgraph"): "n_nodes nodes uid",
    ("Backend", "ggml_backend"): "iface.free iface.graph_compute iface.graph_optimize context",
    ("Buffer", "ggml_backend_buffer"): "iface.clear context size",
    ("TypeTraits", "ggml_type_traits"): "to_float",
}
FIRST_FIELDS = [  # of structs whose rest we leave out
    ("Device", "ggml_backend_device", "init_backend"),
    ("Device", "ggml_backend_device", "get_buffer_type"),
    ("BufferType", "ggml_backend_buffer_type", "alloc_buffer"),
]


def test_our_view_of_ggml_is_the_pinned_versions_own(llama_source):
    text = HEADER.read_text("utf-8")
    pairs = [(name, f"GGML_{name}") for name in re.findall(r"constexpr int32_t (\w+)", text)]
    for enum, body in re.findall(r"enum class (\w+).*?{(.*?)}", text, re.DOTALL):
        prefix = re.sub(r"\B(?=[A-Z])", "_", enum).upper()
        pairs += [(f"{enum}::{n}", f"GGML_{prefix}_{n}") for n in re.findall(r"(\w+) =", body)]
    assert len(pairs) > 25
    for (mine, theirs), fields in FIELDS.items():
        pairs.append((f"sizeof({mine})", f"sizeof({theirs})"))
        for field in fields.split():
            own = field.removeprefix("iface.")
            pairs.append((f"offsetof({mine}, {own})", f"offsetof({theirs}, {field})"))
    for mine, theirs, field in FIRST_FIELDS:
        pairs.append((f"offsetof({mine}, {field})", f"offsetof({theirs}, iface.{field})"))
    lines = [f'#include "{name}"' for name in ("ggml-impl.h", "ggml-backend-impl.h", HEADER)]
    lines += ["using namespace ggml;", *(f"static_assert(int({a}) == int({b}));" for a, b in pairs)]
    folders = [f"-I{llama_source / 'ggml' / name}" for name in ("include", "src")]
    command = ["c++", "-std=c++20", "-fsyntax-only", *folders, "-xc++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def test_the_kernels_pin_is_the_projects():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert f"llama-cpp-python=={PINNED_BINDING}" in project["dependencies"]
