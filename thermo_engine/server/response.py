"""Carries a `Completion` from a thread of its own to the client, and cancels it when the client leaves."""

import asyncio
import contextlib
import json
import threading
from collections.abc import Callable
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from thermo_engine.server.completion import Completion
from thermo_engine.server.protocol import ApiError, as_api_error

CLIENT_LEFT = 499  # nginx's status for it. It is counted, never sent.
KEEP_ALIVE_SECONDS = 10  # A vote is silent for long enough that clients and proxies would hang up.

MAX_UNSENT_BYTES = 1 << 20  # Past this, the request's thread waits for its client, and tokens queue in its inbox.

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_COMMENT = b": working\n\n"
_encode = json.JSONEncoder(separators=(",", ":")).encode

CHUNK_SECONDS = 0.025
SECONDS_PER_REQUEST, MAX_SECONDS = 0.006, 0.4  # A busy server waits longer, so its rate of chunks stays level.


def error_response(api_error: ApiError) -> Response:
    return JSONResponse(api_error.to_dict(), api_error.status, api_error.headers)


class CompletionResponse(Response):
    """Sends a completion, whole or streamed, while a thread of its own makes it.

    Starlette's own responses notice a disconnect only while they stream, and would change threads for each chunk.
    """

    def __init__(self, completion: Completion, on_end: Callable[[int], None]) -> None:
        super().__init__()
        self._completion, self._on_end = completion, on_end
        self._outbox: asyncio.Queue[bytes | Response | None] = asyncio.Queue()  # Events or a whole reply, then None.
        self._unsent, self._sent = 0, threading.Condition()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def put(item: bytes | Response | None) -> None:
            with contextlib.suppress(RuntimeError):  # After a forced exit, the loop is closed.
                loop.call_soon_threadsafe(self._outbox.put_nowait, item)

        tasks, first = [asyncio.create_task(self._watch(receive))], None
        try:
            threading.Thread(target=self._work, args=(put,), name="request", daemon=True).start()
            first = await self._outbox.get()
            if isinstance(first, Response):
                await first(scope, receive, send)
            elif first is not None:
                tasks.append(asyncio.create_task(self._keep_alive()))
                await self._send_events(send)
        except asyncio.CancelledError:  # A second Ctrl-C. uvicorn would print a traceback for each request.
            api_error = ApiError(503, "the server was stopped")
            if first is None:
                await error_response(api_error)(scope, receive, send)
            elif isinstance(first, bytes):
                await send({"type": "http.response.body", "body": _event(api_error.to_dict())})
        finally:
            for task in tasks:
                task.cancel()
            self._cancel()
            self._on_end(self.status_code)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.status_code = CLIENT_LEFT
        self._cancel()

    def _cancel(self) -> None:
        self._completion.cancel()
        with self._sent:
            self._sent.notify()

    async def _keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._outbox.empty():
                self._outbox.put_nowait(_COMMENT)

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            items = [await self._outbox.get()]
            items += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            more = None not in items
            events = b"".join(item for item in items if isinstance(item, bytes))
            await send({"type": "http.response.body", "body": events, "more_body": more})
            with self._sent:
                self._unsent = max(self._unsent - len(events), 0)
                self._sent.notify()

    def _work(self, put: Callable[[bytes | Response | None], None]) -> None:
        completion, streaming = self._completion, False
        try:
            completion.prepare()
            if streaming := completion.body.stream:
                put(b"")  # The status can go out.
                for chunk in completion.objects():
                    with self._sent:
                        self._sent.wait_for(lambda: self._unsent < MAX_UNSENT_BYTES or completion.cancelled)
                        self._unsent += len(event := _event(chunk))
                    if not completion.cancelled:
                        put(event)
                put(b"data: [DONE]\n\n")
            else:
                (reply,) = completion.objects()
                put(Response(_encode(reply), media_type="application/json"))
        except Exception as error:
            if completion.cancelled:  # Nobody is listening, and the engine may be closing.
                return
            api_error = as_api_error(error, completion.body)
            self.status_code = api_error.status
            put(_event(api_error.to_dict()) if streaming else error_response(api_error))
        finally:
            put(None)


def _event(data: dict[str, Any]) -> bytes:
    return f"data: {_encode(data)}\n\n".encode()


def chunk_seconds(open_requests: int) -> float:
    """How often a request hears from the engine. Waking its thread and sending a chunk take time from the steps."""
    return max(CHUNK_SECONDS, min(SECONDS_PER_REQUEST * open_requests, MAX_SECONDS))
