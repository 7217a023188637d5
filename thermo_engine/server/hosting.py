"""The socket, and uvicorn on it."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI

from thermo_engine.errors import InputError

STALL_SECONDS = 3.0  # While the server stops: how long a client may take to finish its upload, or go without reading.


def bind(host: str, port: int) -> socket.socket:
    """Takes the address at once, so that a busy port is known before a model loads. It does not listen yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host} is not an address: {error}") from None
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host} port {port}: {error.strerror}; change --port or --host") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """On SIGTERM or Ctrl-C, uvicorn stops listening, lets the open requests finish, and raises the signal again."""

    def __init__(self, app: FastAPI, on_ready: Callable[[], None]) -> None:
        # Clients keep an idle connection for 5 s, and race with a server that drops it at the same moment.
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=75))
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        dropping = asyncio.create_task(self._drop_stalled())
        try:
            await super().shutdown(sockets)
        finally:
            dropping.cancel()

    async def _drop_stalled(self) -> None:
        """uvicorn would wait for ever on a client that does not finish its request, or does not read its reply."""
        while True:
            connections: list[Any] = list(self.server_state.connections)
            unsent = {each: each.transport.get_write_buffer_size() for each in connections}
            await asyncio.sleep(STALL_SECONDS)
            for each in filter(self.server_state.connections.__contains__, connections):
                is_uploading = each.cycle and each.cycle.more_body
                if is_uploading or 0 < unsent[each] == each.transport.get_write_buffer_size():
                    each.transport.abort()
