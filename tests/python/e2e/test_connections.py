"""What one client's connection may take of a server, and which web pages may ask."""

import http.client
import json
import random
import select
import socket
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import Response
from headrace import InputError
from headrace.options.serving import ServeOptions
from headrace.report.prometheus import MetricsServer
from headrace.server import connection, transport
from headrace.server.access import refusal
from headrace.server.application import read_body
from headrace.server.capacity import Capacity
from headrace.server.errors import ApiError

MIB = 2**20
GET = b"GET /bytes/2 HTTP/1.1\r\nHost: localhost\r\n"
POST = b"POST /length HTTP/1.1\r\nHost: localhost\r\n"


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Clients(ExitStack):
    def __init__(self, port, capacity=None):
        super().__init__()
        self.port, self.capacity = port, capacity

    def send(self, data):
        client = self.enter_context(socket.create_connection(("127.0.0.1", self.port), 60))
        client.sendall(data)
        return client

    def ask(self, data):
        with self.send(data) as client:
            return answer(client)


def answer(client):
    with closing(http.client.HTTPResponse(client)) as response:
        response.begin()
        return response.status, response.read()


def upload(size, sent):
    return POST + b"Content-Length: %d\r\n\r\n" % size + b" " * sent


@contextmanager
def listening(size_bytes=4 * MIB):
    """The transport before a small application. All that it held must be given back."""
    app = FastAPI(exception_handlers={ApiError: lambda _, error: refusal(error)})

    @app.post("/length")
    async def length(request: Request):
        return len(await read_body(request, MIB))

    @app.get("/bytes/{count}")
    async def some_bytes(count: int):
        return Response(b"x" * count)

    capacity, listener = Capacity(size_bytes, "--request-ram"), transport.bind("127.0.0.1", 0)
    server = transport.HttpServer(app, listener, capacity)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        with Clients(listener.getsockname()[1], capacity) as clients:
            yield clients
        until(lambda: (capacity.held_bytes, capacity.waiting) == (0, {}))
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(autouse=True)
def nothing_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


def test_a_head_has_a_size_and_a_count_of_headers():
    def padded(size):
        return (GET + b"A: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    with listening() as clients:
        for head, status in (
            (padded(32_768), 200),
            (padded(32_769), 431),
            (padded(20 * MIB), 431),
            (b"GET /" + b"a" * MIB, 431),
            (GET + b"A: b\r\n" * 99 + b"\r\n", 200),
            (GET + b"A: b\r\n" * 100 + b"\r\n", 431),
            (POST + b"Transfer-Encoding: gzip\r\n\r\n", 400),
            (POST + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n", 400),
            (POST + b"Transfer-Encoding: chunked\r\n\r\n1;" + b"a" * MIB, 431),
            (upload(9 * MIB, 9 * MIB), 413),
            (b"\x16\x03\x01", 400),
        ):
            got, body = clients.ask(head)
            assert got == status, head[:80]
            assert status == 200 or json.loads(body)["error"]["message"]


def test_a_request_that_stalls_or_trickles_gets_408_and_a_slow_one_its_answer(monkeypatch):
    monkeypatch.setattr(connection, "STALL_SECONDS", 1)
    with listening() as clients:
        stalled = [clients.send(data) for data in (b"", GET, upload(MIB, MIB - 1))]
        trickling, slow = clients.send(GET + b"A: "), clients.send(upload(MIB, 0))
        sent = 0
        while not select.select([trickling], [], [], 0.02)[0]:
            trickling.sendall(b"a")
            sent += slow.send(b" " * 1000)
        slow.sendall(b" " * (MIB - sent))
        assert [answer(client)[0] for client in (*stalled, trickling)] == [408] * 4
        assert answer(slow) == (200, b"%d" % MIB)


@pytest.mark.parametrize(
    ("data", "count"),
    [(upload(MIB, MIB - 1), 6), (upload(9, 1), 120), (GET + b"A: " + b"a" * 30_000, 80)],
    ids=["large uploads", "small uploads", "heads"],
)
def test_stalled_requests_give_way_to_one_that_arrives(data, count):
    with listening() as clients:
        oldest, *_ = [clients.send(data) for _ in range(count)]
        assert answer(oldest)[0] == 429
        until(lambda: clients.capacity.held_bytes <= 4 * MIB)
        assert clients.ask(upload(MIB, MIB)) == (200, b"%d" % MIB)


def test_unread_answers_count_and_give_way():
    with listening(16 * MIB) as clients:
        large = GET.replace(b"/2", b"/%d" % (4 * MIB)) + b"\r\n"
        unread = []
        for _ in range(6):
            unread.append(clients.send(large * 2))
            select.select(unread[-1:], [], [])
        assert clients.ask(GET + b"\r\n") == (200, b"xx")
        assert 4 * MIB < clients.capacity.held_bytes <= 16 * MIB
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            answer(unread[0])
        assert answer(unread[-1])[0] == 200


def test_a_client_that_reads_nothing_is_dropped(monkeypatch):
    brief = (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 300)
    options = [brief if each[:2] == brief[:2] else each for each in transport._SOCKET_OPTIONS]
    monkeypatch.setattr(transport, "_SOCKET_OPTIONS", options)
    with listening(64 * MIB) as clients:
        client = clients.send(GET.replace(b"/2", b"/%d" % (8 * MIB)) + b"\r\n")
        select.select([client], [], [])
        until(lambda: clients.capacity.held_bytes == 0)


def test_pipelined_and_chunked_requests_are_answered_in_order_however_they_are_cut():
    draw = random.Random(0)
    sizes = [draw.choice([1, 7, 900, 70_000]) for _ in range(60)]
    chunked = POST + b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n"
    data = b"".join(draw.choice([upload(n, n), chunked % (n, b" " * n)]) for n in sizes)
    with listening(MIB // 2) as clients:
        client = clients.send(b"")
        while data:
            data = data[client.send(data[: draw.choice([1, 50, 99_999])]) :]
        with client.makefile("rb") as answers:
            for size in sizes:
                assert answers.readline().split()[1] == b"200"
                length = int(http.client.parse_headers(answers)["Content-Length"])
                assert int(answers.read(length)) == size


def test_damaged_requests_get_no_server_error():
    draw = random.Random(0)
    whole = upload(5, 5) + POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    with listening() as clients:
        for _ in range(200):
            data = bytearray(whole)
            for _ in range(draw.randint(1, 3)):
                data[draw.randrange(len(data))] = draw.choice(b"\0\r\n :;%-9\xff")
            with clients.send(data) as client, client.makefile("rb") as answers:
                select.select([client], [], [], 0.005)
                client.shutdown(socket.SHUT_WR)
                assert b"HTTP/1.1 5" not in answers.read()


def test_the_metrics_port_has_the_same_limits_and_no_client_holds_up_its_end():
    head = b"GET /metrics HTTP/1.1\r\nHost: %s\r\n\r\n"
    server = MetricsServer("127.0.0.1", 0, "tokens")
    with Clients(int(server.url.split(":")[2].split("/")[0])) as clients, closing(server):
        idle = [clients.send(b"GET") for _ in range(150)]
        assert answer(idle[0])[0] == 429
        assert clients.ask(head % (b"a" * MIB))[0] == 431
        assert clients.ask(head % b"other.example")[0] == 403
        assert b"headrace_tokens_total 0.0" in clients.ask(head % b"localhost:9100")[1]


def test_origins_are_taken_as_a_browser_writes_them():
    given = ["HTTPS://Chat.example:443/", "http://[::1]:8080,app://notes"]
    expected = ["https://chat.example", "http://[::1]:8080", "app://notes"]
    assert ServeOptions(allow_origin=given).allow_origin == expected
    for bad in ("chat.example", "http://a/page", "null", "http://*.a", "http://a\r\nB: c"):
        with pytest.raises(InputError, match="--allow-origin: expected the form"):
            ServeOptions(allow_origin=bad)
    with pytest.raises(InputError, match="with no port"):
        ServeOptions(allow_host="chat.example:80")
