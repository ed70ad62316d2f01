"""One request on its way through the workers, and its answer on the way back."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace import _engine
from headrace.cluster.metrics import RouterMetrics
from headrace.cluster.workers import Worker, WorkerDownError, Workers
from headrace.server.access import refusal
from headrace.server.application import event
from headrace.server.capacity import Claim
from headrace.server.errors import ApiError

Result = TypeVar("Result")

GENERATING = ("/v1/chat/completions", "/v1/completions")
_OUTPUT_TOKENS = re.compile(rb'"completion_tokens":(\d+)')
_LAST_EVENTS = (b"data: [DONE]", b'data: {"error"')
# Ends a request's JSON in place of its last brace. Of two fields with one name, the later counts.
_ONE_TOKEN = b',"max_completion_tokens":1,"n":1,"best_of":null,"stream":false}'
# What the HTTP client buffers of a worker's answer, and a prompt's ids for each byte of their JSON.
_CALL_BYTES = 32_768
_STREAM_BYTES = 384 * 1024
_PARSED_BYTES = 12


class Relay(Response):
    """A worker that fails is left out, and the request starts again unless a part has been sent."""

    def __init__(
        self,
        workers: Workers,
        metrics: RouterMetrics,
        method: str,
        path: str,
        body: bytes,
        others: set["Relay"],
    ) -> None:
        """It is among the `others` until it has ended."""
        self.background, self.body = None, body
        self._workers, self._metrics, self._others = workers, metrics, others
        self._method, self._path = method, path
        others.add(self)
        self._start_seconds = time.monotonic()
        self._failed: set[int] = set()
        self._is_streaming = False
        self._output_tokens = 0
        self._error = ApiError(503, "no worker is up")
        self._ending: asyncio.Future[ApiError] = asyncio.Future()

    def close(self, error: ApiError) -> None:
        if not self._ending.done():
            self._ending.set_result(error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            self.close(ApiError(499, "the client has gone"))

        self._send = send
        self._claim: Claim = scope["claim"]
        watcher, work = asyncio.create_task(watch_client()), asyncio.create_task(self._run())
        try:
            waited: list[asyncio.Future[Any]] = [work, self._ending]
            await asyncio.wait(waited, return_when=asyncio.FIRST_COMPLETED)
            response = work.result() if work.done() else self._ending.result()
        except ApiError as error:
            response = error.with_traceback(None)  # Its frames would hold this object.
        finally:
            self._others.discard(self)
            watcher.cancel()
            work.cancel()
        if self._is_streaming:
            last = event(response.body) if isinstance(response, ApiError) else ""
            await send({"type": "http.response.body", "body": last.encode()})
        else:
            await (refusal(response) if isinstance(response, ApiError) else response)(
                scope, receive, send
            )

    async def _run(self) -> Response:
        self._claim.hold(_CALL_BYTES)
        if self._path not in GENERATING:
            return await self._ask_any(self._path)
        described = await self._ask_any(f"/cluster/describe{self._path}")
        if described.status_code != 200:
            return described
        self._claim.hold(_PARSED_BYTES * len(described.body))
        order = json.loads(bytes(described.body))
        prompts, scope = order["prompt"], json.dumps([order["model"], order["cache_salt"]])
        answers = len(prompts) * order.pop("n")
        context = max(map(len, prompts)) + order["max_tokens"]
        arrival = _engine.Arrival(prompts[0], scope, sum(map(len, prompts)), answers, context)
        while True:
            route = self._workers.dispatcher.assign(time.monotonic(), arrival, self._failed)
            self._check(route)
            try:
                return await self._follow(route, order)
            except WorkerDownError as error:
                if self._is_streaming:
                    raise ApiError(502, f"the worker has failed: {error}") from None
                self._metrics.retries.inc()
            finally:
                self._workers.dispatcher.note_end(
                    time.monotonic(), route.ticket, self._output_tokens
                )

    def _check(self, route: _engine.Assignment) -> None:
        if route.verdict == _engine.Verdict.accepted:
            return
        self._metrics.rejections.labels(route.verdict.name).inc()
        if route.verdict == _engine.Verdict.no_worker:
            raise self._error
        cause = f"tokens would be {route.token_seconds:.3g} s apart"
        if route.verdict == _engine.Verdict.late_first_token:
            cause = f"the first token would take {route.first_token_seconds:.3g} s"
        raise ApiError.busy(f"the workers are too busy: {cause}")

    async def _follow(self, route: _engine.Assignment, order: dict[str, Any]) -> Response:
        dispatcher = self._workers.dispatcher
        if route.prefill is not None:
            # Whatever it does not hand over, the next worker computes.
            path, body = "/v1/completions", json.dumps(order | {"max_tokens": 1}).encode()
            if order.get("has_media"):  # Ids cannot stand for them.
                path, body = self._path, bytes(self.body).rstrip()[:-1] + _ONE_TOKEN
                self._claim.hold(len(body))
            await self._call(self._workers.all[route.prefill], path, body, self._read)
            dispatcher.note_handed_over(time.monotonic(), route.ticket)

        async def pass_on(answer: aiohttp.ClientResponse) -> Response:
            if answer.content_type == "text/event-stream":
                return await self._stream(answer, route.ticket)
            response = await self._read(answer)
            if found := _OUTPUT_TOKENS.search(response.body[-400:]):
                self._output_tokens = int(found[1])
            return response

        return await self._call(
            self._workers.all[route.worker], self._path, bytes(self.body), pass_on
        )

    async def _ask_any(self, path: str) -> Response:
        while others := [w for w in self._workers.up() if w.index not in self._failed]:
            with suppress(WorkerDownError):
                worker = min(others, key=lambda each: (-each.context_tokens, len(each.calls)))
                return await self._call(worker, path, bytes(self.body), self._read)
        raise self._error

    async def _call(
        self,
        worker: Worker,
        path: str,
        body: bytes,
        take: Callable[[aiohttp.ClientResponse], Awaitable[Result]],
    ) -> Result:
        async def call() -> Result:
            request = self._workers.session.request
            async with request(
                self._method, worker.url + path, data=body or None, allow_redirects=False
            ) as answer:
                if answer.status in (408, 429):
                    self._error = ApiError.busy("the workers' queues are full")
                elif answer.status >= 500 or answer.status in (401, 403):
                    self._note_failure(await answer.read(), f"status {answer.status}")
                else:
                    return await take(answer)
                raise WorkerDownError(f"status {answer.status}")

        # A task of its own, which the health check cancels if the worker stops answering.
        task = asyncio.create_task(call())
        worker.calls.add(task)
        try:
            await asyncio.wait([task])
            if task.cancelled():
                raise WorkerDownError(worker.trouble)
            return task.result()
        except (aiohttp.ClientError, asyncio.TimeoutError, WorkerDownError) as error:
            self._failed.add(worker.index)
            if isinstance(error, WorkerDownError):
                raise
            down = WorkerDownError.of(error)
            self._workers.mark_down(worker, str(down))
            raise down from None
        finally:
            task.cancel()
            worker.calls.discard(task)

    def _note_failure(self, body: bytes, cause: str) -> None:
        with suppress(ValueError, LookupError, TypeError):
            cause = json.loads(body)["error"]["message"]
        self._error = ApiError(502, f"the worker has failed: {cause}")

    async def _read(self, answer: aiohttp.ClientResponse) -> Response:
        self._claim.hold(2 * (answer.content_length or 0), is_answer=True)
        return Response(await answer.read(), answer.status, media_type=answer.content_type)

    async def _stream(self, answer: aiohttp.ClientResponse, ticket: int) -> Response:
        """Only whole events go on, so that an error can follow any of them."""
        rest, count = b"", 0
        self._claim.hold(_STREAM_BYTES)
        async for chunk in answer.content.iter_any():
            self._claim.hold(3 * len(chunk), is_answer=True)
            events, mark, rest = (rest + chunk).rpartition(b"\n\n")
            if not mark:
                continue
            if not self._is_streaming:
                if events.startswith(_LAST_EVENTS[1]) and b'"server_error"' in events:
                    self._note_failure(events.removeprefix(b"data: "), "an error event")
                    raise WorkerDownError("it sends an error")
                self._is_streaming = True
                self._workers.dispatcher.note_first_token(time.monotonic(), ticket)
                self._metrics.first_token.observe(time.monotonic() - self._start_seconds)
                headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send(
                {"type": "http.response.body", "body": events + mark, "more_body": True}
            )
            self._claim.hold(-3 * len(events + mark))
            count += events.count(mark) + 1
            if events.rpartition(mark)[2].startswith(_LAST_EVENTS):
                self._output_tokens = count - 1
                with suppress(aiohttp.ClientError):
                    await answer.read()  # So that the connection is used again.
                return Response()
        raise WorkerDownError("its answer ends early")
