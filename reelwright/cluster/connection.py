"""Starts a local Ray, or joins a cluster. Ray is imported late, because it reads its settings on import."""

import logging
import os
import secrets
import site
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import chdir, contextmanager, redirect_stdout
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from packaging.version import Version

from shared.errors import UserError, how_to_install
from shared.folders import DEFAULTS, data_folder

LOCAL = "local"
AUTO = "auto"
OLDEST_RAY = "2.61"  # we need its `shutdown(wait_for_processes=True)`
_HOMES = ("HOME", "USERPROFILE")
_REACHABLE_WITHIN = 5  # seconds


@contextmanager
def connected(address: str) -> Iterator[dict[str, Any]]:
    """Keeps a connection to Ray open. Meanwhile stdout, which Ray prints to, is redirected to stderr.

    Yields the working folder and home folder that a local worker must restore, as arguments of `Actor`. Ray itself is
    started with other ones.
    """
    spec = find_spec("ray")
    if not spec or not spec.origin:
        raise UserError(f"--ray needs the package Ray. {how_to_install('ray')}, or leave --ray out.")
    version = metadata.version("ray")
    if Version(version) < Version(OLDEST_RAY):
        raise UserError(f"--ray needs Ray {OLDEST_RAY} or newer, not {version}. {how_to_install('--upgrade ray')}.")
    is_local = address == LOCAL
    environment = {"folder": str(Path.cwd()), "homes": dict.fromkeys(_HOMES, str(Path.home()))} if is_local else {}
    with redirect_stdout(sys.stderr), _environment(_local_ray_settings() if is_local else {}):
        import ray

        try:
            _start(address)
            yield environment
        finally:
            ray.shutdown(wait_for_processes=True)


def _start(address: str) -> None:
    """Calls `ray.init`, and explains a failure."""
    import ray

    # Without a count, Ray would ask a TPU host's metadata server about its chips.
    options = {"include_dashboard": False, "resources": {"TPU": 0}} if address == LOCAL else {}
    try:
        if address not in (LOCAL, AUTO):  # Ray itself would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _REACHABLE_WITHIN).close()
        # Ray puts the working folder first on the workers' import path, where a user's `models` must not be.
        with _environment(_stand_in_home() if address == LOCAL else {}), chdir(DEFAULTS.parent):
            ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        if address == LOCAL:
            raise UserError(f"A local Ray cannot be started: {error}. Fix that, or leave --ray out.") from error
        raise UserError(
            f'The Ray cluster at "{address}" cannot be joined: {str(error).rstrip(".")}. Run this on one of its '
            "hosts, with the address that `ray start` printed. Without an address, --ray starts a local Ray."
        ) from error


def _local_ray_settings() -> dict[str, str]:
    """Environment variables for a Ray that only this process can use, and that contacts no other host."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this is what binds every port to 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",  # or the host's other users could run code as this one
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # the workers run on this very Python
        "RAY_enable_worker_prestart": "0",  # or Ray would start an idle process for each core
        "RAY_prestart_worker_first_driver": "0",
    }


def _stand_in_home() -> dict[str, str]:
    """Environment variables for a home folder whose config tells Ray that it is not in a cloud.

    Without that file Ray queries the clouds' metadata servers, even with statistics off.
    """
    home = data_folder() / "ray" / "home"
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n", encoding="utf-8")
    return dict.fromkeys(_HOMES, str(home)) | {"PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Changes environment variables for the duration of the block."""
    before = {key: os.environ[key] for key in changes if key in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for key in changes:
            os.environ.pop(key, None)
        os.environ.update(before)
