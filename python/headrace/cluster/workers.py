"""The router's workers: their addresses, their health, and the dispatcher's view of them."""

import asyncio
import errno
import json
import math
import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from headrace import _engine
from headrace.errors import InputError
from headrace.options.serving import Routing
from headrace.report.console import log_line

_CHECK_SECONDS = 1.0
_SAME_KEYS = ("names", "family", "parameters", "precision", "weights", "fingerprint")


def routing_policy(
    options: Routing, block_tokens: int = _engine.BLOCK_TOKENS
) -> _engine.RoutingPolicy:
    targets = (options.max_ttft or math.inf, options.max_tpot or math.inf)
    return _engine.RoutingPolicy(*targets, options.pool_size, block_tokens)


def open_session(options: Routing) -> aiohttp.ClientSession:
    key = options.worker_key or os.environ.get("HEADRACE_WORKER_KEY")
    if key and not key.isprintable():
        raise InputError("--worker-key: it holds a control character")
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"}
        | ({"Authorization": f"Bearer {key}"} if key else {}),
        timeout=aiohttp.ClientTimeout(sock_connect=options.worker_timeout),
        read_bufsize=2**15,
    )


class WorkerDownError(Exception):
    """`may_finish`: it takes no new connection, as when it drains. Old ones end by themselves."""

    def __init__(self, cause: str, may_finish: bool = False) -> None:
        super().__init__(cause)
        self.may_finish = may_finish

    @staticmethod
    def of(error: Exception) -> "WorkerDownError":
        code = getattr(error, "errno", 0) or 0
        if isinstance(error, asyncio.TimeoutError):
            return WorkerDownError("it does not answer")
        has_closed = isinstance(error, aiohttp.ServerDisconnectedError)
        cause = os.strerror(code) if code in errno.errorcode else str(error) or type(error).__name__
        return WorkerDownError(cause, has_closed or code in (errno.ECONNREFUSED, errno.ECONNRESET))


async def read_status(session: aiohttp.ClientSession, url: str, seconds: float) -> dict[str, Any]:
    """Raises InputError if it answers, but cannot be used."""
    try:
        timeout = aiohttp.ClientTimeout(total=seconds)
        async with session.get(
            f"{url}/cluster/status", timeout=timeout, allow_redirects=False
        ) as response:
            if response.status == 401:
                raise InputError("it refuses the key\n  Give its --api-key as --worker-key.")
            if response.status == 403:
                remedy = f"Start it with --allow-host {response.url.host}, or with an --api-key."
                raise InputError(f"it refuses to be asked by that name\n  {remedy}")
            if (is_busy := response.status in (408, 429)) or response.status >= 500:
                raise WorkerDownError(f"it answers with status {response.status}", is_busy)
            body = await response.read()
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        raise WorkerDownError.of(error) from None
    status = None
    with suppress(ValueError, RecursionError):
        status = json.loads(body)
    if not isinstance(status, dict) or not status.keys() >= {*_SAME_KEYS, "instance", "role"}:
        raise InputError("this is not a `headrace serve`")
    return status


@dataclass
class Worker:
    index: int
    url: str
    status: dict[str, Any] | None = None  # While it is up.
    trouble: str = ""
    is_draining: bool = False
    instance: str = ""
    answers_until: float = 0  # Were it to drain from its last check on.
    calls: set["asyncio.Task[Any]"] = field(default_factory=set)

    @property
    def context_tokens(self) -> int:
        return int(self.status["context_tokens"]) if self.status else 0

    @property
    def state(self) -> str:
        if self.is_draining:
            return "draining" if self.calls else "drained"
        return "up" if self.status else "down"


class Workers:
    def __init__(self, options: Routing, session: aiohttp.ClientSession) -> None:
        self.session = session
        self.all = [Worker(*pair) for pair in enumerate(options.worker or [])]
        self.dispatcher = _engine.Dispatcher(routing_policy(options), len(self.all))
        self._timeout_seconds = options.worker_timeout

    def up(self) -> list[Worker]:
        return [worker for worker in self.all if worker.state == "up"]

    def drain(self, worker: Worker, is_draining: bool) -> None:
        worker.is_draining = is_draining
        self._show(worker)

    def _show(self, worker: Worker, is_new: bool = False) -> None:
        if worker.status:
            self.dispatcher.set_worker(worker.index, json.dumps(worker.status), is_new)
        if worker.state != "up":
            self.dispatcher.set_worker(worker.index, None, False)

    def mark_down(self, worker: Worker, cause: str) -> None:
        if cause != worker.trouble:
            log_line("warning", f"{worker.url} is down: {cause}")
        worker.status, worker.trouble = None, cause
        self._show(worker)

    def _mark_up(self, worker: Worker, status: dict[str, Any]) -> None:
        other = next((each for each in self.all if each.status and each is not worker), worker)
        theirs = status if other is worker else other.status or status
        for key in _SAME_KEYS:
            if status[key] != theirs[key]:
                difference = f"it has {key} {status[key]}, and not {theirs[key]}"
                raise InputError(f"it does not serve what {other.url} does: {difference}")
        worker.answers_until = time.monotonic() + status["drain_seconds"] + self._timeout_seconds
        was_down, worker.status, worker.trouble = not worker.status, status, ""
        self._show(worker, is_new=worker.instance != status["instance"])
        worker.instance = status["instance"]
        if was_down:
            log_line("worker", f"{worker.url} is up, with the role {status['role']}")

    async def check(self, worker: Worker) -> None:
        """Raises InputError as read_status does."""
        try:
            self._mark_up(
                worker, await read_status(self.session, worker.url, self._timeout_seconds)
            )
        except WorkerDownError as error:
            self.mark_down(worker, str(error))
            if not error.may_finish or time.monotonic() > worker.answers_until:
                for call in worker.calls:
                    call.cancel()
        except InputError as error:
            raise InputError(f"--worker {worker.url}: {error}") from None

    async def keep_checking(self, worker: Worker) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                await self.check(worker)
            except InputError as error:
                self.mark_down(worker, str(error).partition(": ")[2])
