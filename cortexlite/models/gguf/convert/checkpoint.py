"""Reads a transformers checkpoint: its JSON files and its tensors."""

import math
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from itertools import product
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which safetensors then looks up by name)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from cortexlite.ipc.errors import InvalidInput

Tensor = NDArray[np.float32]


class HubCheckpoint:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.config = self.json("config.json")
        self._prefixes = {"": ""}

    def part(self, key: str, prefixes: dict[str, str]) -> "HubCheckpoint":
        """A model inside this one, such as its vision encoder.

        Its config is under `key`. It has the tensors that start with one of `prefixes`, which maps
        each old prefix to a new one.
        """
        part = copy(self)
        part.config, part._prefixes = self.config[key], prefixes
        return part

    def json(self, file: str) -> Any:
        """A JSON file's value, or an empty mapping when the checkpoint has no such file."""
        path = self.folder / file
        try:
            return msgspec.json.decode(path.read_text("utf-8-sig")) if path.exists() else {}
        except ValueError as error:
            raise InvalidInput(f"{path} is damaged: {error}") from None

    def shards(self) -> list[str]:
        """The names of its safetensors files. A LoRA adapter is the one without a config."""
        listed = self.json("model.safetensors.index.json").get("weight_map", {}).values()
        return sorted(set(listed)) or [
            "model.safetensors" if self.config else "adapter_model.safetensors"
        ]

    def parameters(self) -> int:
        return sum(math.prod(file.get_slice(key).get_shape()) for _, key, file in self._entries())

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor in turn, so that only one is in memory."""
        for name, key, file in self._entries():
            yield name, file.get_tensor(key).astype(np.float32)

    def _entries(self) -> Iterator[tuple[str, str, Any]]:
        """Each tensor's name, its key in its file, and that open file."""
        for shard in self.shards():
            try:
                with safe_open(self.folder / shard, "numpy") as file:
                    for key, (old, new) in product(sorted(file.keys()), self._prefixes.items()):
                        if key.startswith(old):
                            yield new + key.removeprefix(old), key, file
            except (SafetensorError, FileNotFoundError) as error:
                raise InvalidInput(f"{self.folder / shard} cannot be read: {error}") from None

    def refusal(self, reason: str) -> InvalidInput:
        problem = f"{self.name} cannot be converted faithfully: {reason}."
        if not self.config:  # an adapter
            return InvalidInput(f"{problem} Use llama.cpp's convert_lora_to_gguf.py.")
        is_repo = self.folder.parent.name == "snapshots"
        given = ["--remote", self.name] if is_repo else [str(self.folder)]
        short = re.sub(r"[^\w.-]+", "-", Path(self.name).name).strip(".-").lower() or "model"
        requirements = "llama.cpp/requirements/requirements-convert_hf_to_gguf.txt"
        commands = [
            ["git", "clone", "https://github.com/ggml-org/llama.cpp"],
            ["python", "-m", "pip", "install", "-r", requirements],
            ["python", "llama.cpp/convert_hf_to_gguf.py", *given, "--outfile", f"{short}.gguf"],
            ["cortexlite", "create", short, "--from", f"{short}.gguf", "--quantize", "Q4_K_M"],
        ]
        if sys.platform == "win32":
            script = "; ".join(map(subprocess.list2cmdline, commands))
        else:
            script = " && ".join(map(shlex.join, commands))
        return InvalidInput(
            f"{problem} Find a GGUF build of it with 'cortexlite search {short}', or use "
            f"llama.cpp's converter, in a new virtual environment: {script}"
        )

    @contextmanager
    def refusing_odd_settings(self) -> Iterator[None]:
        """Its JSON files are read without a schema, so a missing or mistyped key shows in use."""
        try:
            yield
        except KeyError as error:
            raise self.refusal(f"its settings lack {error}") from None
        except (TypeError, AttributeError, ValueError) as error:
            raise self.refusal(
                f"its settings are not as transformers writes them ({error})"
            ) from None

    @property
    def chat_template(self) -> Any:
        """Its text, or a list of named ones, or None."""
        if (file := self.folder / "chat_template.jinja").exists():
            return file.read_text("utf-8-sig")
        settings = self.json("tokenizer_config.json") | self.json("chat_template.json")
        return settings.get("chat_template")

    def require(self, **expected: object) -> None:
        """Refuse a config that sets any of these keys to another value."""
        for key, value in expected.items():
            if self.config.get(key, value) != value:
                raise self.refusal(f"its {key} is {self.config[key]!r}")
