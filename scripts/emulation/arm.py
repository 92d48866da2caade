"""Linux on 64-bit Arm, under qemu. QEMU_CPU may name a processor with fewer features."""

import shlex

from scripts.emulation.foreign import Foreign

SYSTEM = "/usr/aarch64-linux-gnu"  # Debian's C library for cross compilers


class Arm(Foreign):
    name = "arm"
    conda_platform = "linux-aarch64"
    uv_platform = "aarch64-manylinux_2_36"
    site_packages = "lib/python3.11/site-packages"
    llama_flags = "-DGGML_CPU_ARM_ARCH=armv8.2-a+dotprod+fp16"

    def command(self) -> list[str]:
        return [str(self.python / "bin/emulated-python")]

    def variables(self) -> dict[str, str]:
        return {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": str(self.checkout)}

    def adapt(self) -> None:
        """Python takes this script for itself, so its children are emulated too."""
        python = shlex.quote(str(self.python / "bin/python3.11"))
        script = self.python / "bin/emulated-python"
        # This Python needs its own libstdc++, which is newer than the cross compiler's.
        libraries = shlex.quote(f"LD_LIBRARY_PATH={self.python / 'lib'}")
        qemu = f"qemu-aarch64-static -L {SYSTEM} -E {libraries}"
        script.write_text(f'#!/bin/sh\nexec {qemu} -0 "$0" {python} "$@"\n')
        script.chmod(0o755)
