"""The routes, and the checks that turn a request away before it costs the engine anything."""

import secrets
import time
from typing import Any

import prometheus_client
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from thermo_engine.api.engine import EngineClient
from thermo_engine.server.bodies import Body, ChatBody, CompletionBody
from thermo_engine.server.completion import Completion
from thermo_engine.server.metrics import Metrics
from thermo_engine.server.pacing import chunk_seconds
from thermo_engine.server.policy import Policy
from thermo_engine.server.refusals import Refusal
from thermo_engine.server.relay import CLIENT_LEFT, Relay, refuse


def make_app(engine: EngineClient, policy: Policy) -> FastAPI:
    routes = _Routes(engine, policy)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(routes.check_key)])
    v1.post("/chat/completions")(routes.chat)
    v1.post("/completions")(routes.completions)
    v1.get("/models")(routes.models)
    v1.get("/models/{name:path}")(routes.model)
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _on_refusal, HTTPException: _on_no_route})
    app.include_router(v1)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    return app


class _Routes:
    def __init__(self, engine: EngineClient, policy: Policy) -> None:
        self._engine, self._policy, self._metrics = engine, policy, Metrics(engine)
        self._started = int(time.time())
        self._open = 0  # Only the event loop touches it.
        self._metrics.open_requests.set_function(lambda: self._open)

    async def check_key(self, request: Request) -> None:
        if self._policy.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            key.encode("latin-1"), self._policy.api_key.encode()
        ):
            self._metrics.requests.labels(401).inc()
            raise Refusal(401, "send this server's key as `Authorization: Bearer KEY`", code="invalid_api_key")

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, ChatBody)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, CompletionBody)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(self._policy.model_name)]}

    async def model(self, name: str) -> dict[str, Any]:
        self._check_model(name)
        card = {"id": self._policy.model_name, "object": "model", "created": self._started, "owned_by": "thermo-engine"}
        return card | {"max_model_len": self._engine.checkpoint.config.max_positions}

    async def health(self) -> dict[str, str]:
        return {"status": "ok"}

    def metrics(self) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _complete(self, request: Request, kind: type[Body]) -> Response:
        try:
            body = kind.parse(await self._read(request))
            self._check_model(body.model)
            if self._open >= self._policy.max_requests:
                message = f"the queue is full, at {self._policy.max_requests:,} requests; try again shortly"
                raise Refusal(429, message, code="queue_full")
        except Refusal as refusal:
            self._metrics.requests.labels(refusal.status).inc()
            raise
        self._open += 1
        began = time.monotonic()

        def on_end(status: int) -> None:
            self._open -= 1
            self._metrics.requests.labels(status).inc()
            if status == 200:
                self._metrics.request_seconds.observe(time.monotonic() - began)

        return Relay(
            Completion(self._engine, self._policy, self._metrics, lambda: chunk_seconds(self._open), body), on_end
        )

    async def _read(self, request: Request) -> bytes:
        # A web page can post the other types to a server on its visitor's loopback, with no preflight.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "send the header `Content-Type: application/json`")
        limit, data = self._policy.max_body, bytearray()
        too_large = Refusal(413, f"the body is over this server's limit of {limit:,} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limit:
                    raise too_large
        except ClientDisconnect:
            raise Refusal(CLIENT_LEFT, "the client left") from None
        return bytes(data)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._policy.model_name, self._engine.checkpoint.name):
            message = f"this server has only the model {self._policy.model_name!r}"
            raise Refusal(404, message, param="model", code="model_not_found")


async def _on_refusal(request: Request, refusal: Refusal) -> Response:
    return refuse(refusal)


async def _on_no_route(request: Request, error: HTTPException) -> Response:
    refusal = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path[:200]}")
    refusal.headers = dict(error.headers or {})
    return refuse(refusal)
