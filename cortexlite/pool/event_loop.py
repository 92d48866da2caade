"""The event loop of a process that listens and starts workers.

On Windows, asyncio closes the listening socket for good if a client resets its connection before
it is accepted. It also logs a traceback for each later reset. The loop here does neither.
"""

import asyncio
import socket
import sys
from typing import Any

if sys.platform == "win32":
    # A reset also comes as ERROR_UNEXP_NET_ERR, ERROR_NETNAME_DELETED or WSAENOTCONN.
    _RESETS = (59, 64, 10057)

    class _Proactor(asyncio.IocpProactor):
        def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
            return asyncio.ensure_future(self._accept_a_live_one(listener))

        async def _accept_a_live_one(self, listener: socket.socket) -> Any:
            while True:
                try:
                    return await super().accept(listener)
                except OSError:
                    if listener.fileno() == -1:  # it has been closed
                        raise
                await asyncio.sleep(0.01)  # in case the fault lasts

    def _log_unless_reset(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if not isinstance(error, ConnectionError) and getattr(error, "winerror", 0) not in _RESETS:
            loop.default_exception_handler(context)

    def new_event_loop() -> asyncio.AbstractEventLoop:
        loop = asyncio.ProactorEventLoop(_Proactor())
        loop.set_exception_handler(_log_unless_reset)
        return loop

else:
    new_event_loop = asyncio.new_event_loop
