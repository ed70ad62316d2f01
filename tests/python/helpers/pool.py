"""A real Redis server on loopback, as a KV pool."""

import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

from helpers.ranks import free_port


class Pool:
    def __init__(self, folder, flags, tls):
        self.port, self.tls_port = free_port(), free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._words = ["redis-server", "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self._words += ["--dir", folder, *flags, *(["--tls-port", self.tls_port] if tls else [])]
        self.start()

    def start(self):
        self.process = subprocess.Popen(list(map(str, self._words)), stdout=subprocess.DEVNULL)
        while not self.ask("PING"):
            assert self.process.poll() is None
            time.sleep(0.01)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, *words, data=None):
        """The reply, as bytes. `data` is the last word."""
        command = ["redis-cli", "-p", self.port, "--raw", *(["-x"] if data else []), *words]
        result = subprocess.run(list(map(str, command)), input=data, capture_output=True)
        return result.stdout.removesuffix(b"\n")

    def names(self):
        return sorted(self.ask("KEYS", "*").decode().split())


@contextmanager
def kv_pool(folder, *flags, tls=False):
    if not shutil.which("redis-server"):
        pytest.skip("needs redis-server")
    pool = Pool(folder, flags, tls)
    try:
        yield pool
    finally:
        pool.kill()
