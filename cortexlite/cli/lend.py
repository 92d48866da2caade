"""cortexlite lend: offers this machine's devices to another's `serve --rpc`."""

import ipaddress
import signal
from contextlib import suppress
from typing import Annotated

import typer

from cortexlite.cli.load_flags import Threads
from cortexlite.cli.options import DEFAULT_HOST, flag
from cortexlite.cli.output import printable, say
from cortexlite.ipc.devices import device_names
from cortexlite.ipc.errors import InvalidInput, format_size
from cortexlite.pool.machine import default_threads

DEFAULT_PORT = 50052  # as for llama.cpp's rpc-server


def lend(
    # These two have no variable. One that is set for `serve` must not open this port to a network.
    host: Annotated[str, typer.Option(help="The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[int, typer.Option(help="The port.", min=0, max=65535)] = DEFAULT_PORT,
    device: Annotated[
        str | None,
        flag("--device", "What to lend. Default: the GPUs, or else the CPU.", metavar="NAME,..."),
    ] = None,
    threads: Threads = None,
) -> None:
    """Lend this machine's GPUs or CPU to 'serve --rpc'. Whoever can reach the port controls it."""
    import asyncio

    from cortexlite.pool.event_loop import new_event_loop
    from cortexlite.pool.lender import Lender
    from cortexlite.server.lifecycle import TERMINATE, listen
    from cortexlite.server.logs import configure_logging

    if ":" in host:
        raise InvalidInput(f"--host is '{host}', and llama.cpp's RPC has only IPv4.")
    configure_logging(as_json=False, verbose=False)
    listener = listen(host, port)
    address, port = listener.getsockname()
    names = device_names(device)
    lender = Lender(["CPU"] if names == [] else names, threads or default_threads())

    async def run() -> None:
        for lent in await lender.open():
            say(
                printable(
                    f"Lending {lent.name} ({lent.description}, {format_size(lent.free)} free)"
                )
            )
        if not ipaddress.ip_address(address).is_loopback:
            say("Warning: there is no key. Whoever can reach this port can run code here.")
        print(f"Listening on {address}:{port}", flush=True)
        await lender.serve(listener)

    signal.signal(TERMINATE, signal.default_int_handler)
    with suppress(KeyboardInterrupt), asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(run())
