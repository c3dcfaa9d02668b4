"""Runs first in every Python process of these tests, Ray's own included. `$STAGE` is a folder that they share."""

import hashlib
import os
import signal
import sys
import time
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

STAGE = Path(os.environ["STAGE"])
LOOPBACK = {None, "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1"}


def stay_on_this_host(event, arguments):
    """Notes any other host, and stops the call before anything is sent."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in LOOPBACK:
        with (STAGE / "other-hosts").open("a") as file:
            print(host, file=file)
        raise OSError(f"The tests may not reach {host}.")


def load_fake_renderer():
    """By its path, since the project is not on `sys.path` yet."""
    spec = spec_from_file_location("fake_renderer", Path(__file__).parents[2] / "fake_renderer.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.FakeRenderer


class ScriptedRenderer(load_fake_renderer()):
    """Does what the prompt says, and paints a digest of the seed and the files that it was given."""

    def paint(self, job, monitor):
        monitor.notice(f"job {self.jobs_since_loading} of process {os.getpid()}")
        if job.prompt == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if job.prompt == "fail":
            raise RuntimeError("as asked")
        if job.prompt == "break once" and not (STAGE / "broken").exists():
            (STAGE / "broken").touch()
            raise BaseException("a fault that Ray's pool does not take for a death")
        if job.prompt == "hang":
            monitor.progress("hanging", 1, 2)
            time.sleep(300)
        if job.prompt == "a red circle moving left":
            time.sleep(0.2)  # long enough to be killed in
        digest = hashlib.sha256(str(job.seed).encode())
        job.with_paths(lambda path: digest.update(contents(Path(path))) or path)
        return list(digest.digest())


def contents(path):
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    files += path.parent.glob("adapter_config.json") if path.suffix == ".safetensors" else []
    return b"".join(file.read_bytes() for file in files)


sys.addaudithook(stay_on_this_host)
mode = (STAGE / "mode").read_text()
if mode != "real":
    ScriptedRenderer().install()
if any(argument.endswith("default_worker.py") for argument in sys.orig_argv):
    if mode == "absent":
        sys.modules["reelwright"] = None
    if mode == "older":
        sys.path.insert(0, str(STAGE / "older"))
        import reelwright
    if mode == "cards":
        sys.path.insert(0, str(Path(__file__).parents[3]))
        import reelwright.plan.machine

        CARDS = {"0": ("Large", 80 * 2**30, (9, 0)), "1": ("Small", 8 * 2**30, (8, 6))}
        reelwright.plan.machine._cards = lambda: [
            reelwright.plan.machine.Card(*CARDS[os.environ["CUDA_VISIBLE_DEVICES"]])
        ]
