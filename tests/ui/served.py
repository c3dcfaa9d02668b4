"""The real program, serving on a free loopback port."""

import socket
from contextlib import suppress

import httpx
from processes import ROOT, Program, until


class App:
    def __init__(self, folder, *flags, script=ROOT / "wgp.py", env=None):
        self._script, self._env = script, env or {}
        self.home, self.outputs, self._folder, self._flags = folder / "home", folder / "outputs", folder, flags
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self._port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/"
        self.start()

    def start(self):
        flags = "--device", "cpu", "--server-name", "127.0.0.1", "--server-port", self._port, *self._flags
        env = {"REELWRIGHT_HOME": str(self.home), "HF_HUB_OFFLINE": "1"} | self._env
        self.program = Program(self._script, *flags, env=env, cwd=self._folder)
        until(self._answers)

    def _answers(self):
        assert self.program.process.poll() is None, "the app ended"
        with suppress(httpx.TransportError):
            return httpx.get(self.url).is_success and self.program.workers()
