"""Prints docs/cli.md from the commands themselves."""

import textwrap

import typer

from cortexlite.cli.app import app

print("""# Command line

<!-- Made by: python scripts/make_cli_page.py > docs/cli.md -->

Most flags have a variable too: `--gpu-layers` is `CORTEXLITE_GPU_LAYERS`. The models for `serve`
are `CORTEXLITE_MODELS`, separated by spaces. Only a typed loading flag makes `run` or `batch` pass
over a running server. `cortexlite --install-completion` sets up your shell.""")


def print_flags(opening, options):
    if options:
        names = ", ".join(f"`{option.opts[0]}`" for option in options)
        print("\n" + textwrap.fill(f"{opening} {names}.", 100, break_on_hyphens=False))


commands = typer.main.get_command(app).commands
of_serve = {(option.opts[0], option.help) for option in commands["serve"].params}
for name, command in commands.items():
    if command.hidden:
        continue
    context = command.make_context(
        f"cortexlite {name}", [], resilient_parsing=True, terminal_width=96
    )
    options = [option for option in command.params if option.opts[0].startswith("-")]
    shared = [o for o in options if name != "serve" and (o.opts[0], o.help) in of_serve]
    for option in [*shared, command.get_help_option(context)]:
        option.hidden = True
    print(f"\n## cortexlite {name}\n\n```text\n{command.get_help(context)}\n```")
    print_flags("As for `serve`:", shared)
    print_flags("With no variable:", [option for option in options if not option.envvar])
