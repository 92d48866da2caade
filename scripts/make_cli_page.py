"""Prints docs/cli.md from the commands themselves."""

import typer

from cortexlite.cli.app import app

print("""# Command line

<!-- Made by: python scripts/make_cli_page.py > docs/cli.md -->

Each flag but `--name`, `--force`, `--repair`, `--output` and `lend`'s address has a variable too:
`--gpu-layers` is `CORTEXLITE_GPU_LAYERS`. The models for `serve` are `CORTEXLITE_MODELS`, separated
by spaces. Only a typed loading flag makes `run` or `batch` pass over a running server.
`cortexlite --install-completion` sets up your shell.""")
group = typer.main.get_command(app)
for name, command in group.commands.items():
    if command.hidden:
        continue
    context = command.make_context(
        f"cortexlite {name}", [], resilient_parsing=True, terminal_width=96
    )
    print(f"\n## cortexlite {name}\n\n```text\n{command.get_help(context)}\n```")
