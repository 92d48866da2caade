"""Windows on x86-64, under Wine."""

from scripts.emulation.foreign import MODULES, Foreign


class Windows(Foreign):
    name = "windows"
    conda_platform = "win-64"
    uv_platform = "x86_64-pc-windows-msvc"
    site_packages = "Lib/site-packages"
    llama_flags = f"{MODULES} -DGGML_AVX2=ON -DGGML_FMA=ON -DGGML_F16C=ON"

    def command(self) -> list[str]:
        return ["wine", str(self.python / "python.exe")]

    def variables(self) -> dict[str, str]:
        return {"WINEPREFIX": str(self.folder / "wine"), "WINEDEBUG": "-all"}

    def adapt(self) -> None:
        pass
