"""Sets Reelwright up in .venv if need be, then runs it. Needs nothing but Python 3.11 to 3.14.

python start.py [ARGUMENTS]         the same arguments as wgp.py
python start.py test [ARGUMENTS]    the same arguments as pytest
"""

from __future__ import annotations

import hashlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from shared.toolchain import missing_for_triton

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
TORCH_INDEX = "https://download.pytorch.org/whl"
GPU_TORCH = "torch==2.11.0"  # on Linux this brings Triton 3.6.0, the pair that the kernels are tested with
CPU_TORCH = "torch==2.13.0+cpu"
WINDOWS_TRITON = "triton-windows>=3.6,<3.7"
# The versions of Python that this torch has builds for.
OLDEST_PYTHON = (3, 11)
NEWEST_PYTHON = (3, 14)


def cuda_build() -> str | None:
    """The newest of PyTorch's CUDA builds that the driver and every card can run. None without an NVIDIA card."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        report = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
        cards = [line.split(",") for line in report.strip().splitlines()]
        driver = int(cards[0][0].split(".")[0])
        capability = min(float(card[1]) for card in cards)
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    if capability < 7.5:  # before Turing
        return "cu126"
    return "cu130" if driver >= 580 else "cu128"


def torch_choices(platform: str, cuda: str | None) -> list[list[str]]:
    """Ways to install torch, as arguments for pip, to try in turn."""
    if cuda == "cu130" and platform == "linux":  # the build on PyPI
        return [[GPU_TORCH]]
    if cuda:
        return [[f"{GPU_TORCH}+{cuda}", "--index-url", f"{TORCH_INDEX}/{cuda}"]]
    if platform == "darwin":
        return [["torch"]]
    return [[CPU_TORCH], [CPU_TORCH, "--index-url", f"{TORCH_INDEX}/cpu", "--retries", "1"], ["torch"]]


def succeeds(*command: str | Path) -> bool:
    # Set-up prints to stderr, so that stdout holds only what the program prints.
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0


def install(*choices: list[str]) -> None:
    """Runs pip with each list of arguments until one succeeds. Exits if none does."""
    for arguments in choices:
        print(f"Installing {' '.join(arguments)}", file=sys.stderr)
        if succeeds(PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *arguments):
            return
    sys.exit(
        "The installation failed: see pip's message above. If the network was at fault, run the command again. "
        "If a package has no build for this Python, run it with Python 3.12."
    )


def check_python() -> None:
    """Refuses a Python for which torch could never be installed."""
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON or sys.maxsize < 2**32:
        bits = 64 if sys.maxsize > 2**32 else 32
        example = "py -3.12" if sys.platform == "win32" else "python3.12"
        sys.exit(
            f"Reelwright needs a 64-bit Python from 3.11 to 3.14, and this is a {bits}-bit "
            f'{sys.version_info[0]}.{sys.version_info[1]}. Install one, and start with it, as in "{example} start.py".'
        )


def made_by_another_python() -> bool:
    """Whether .venv exists and was made by another minor version of Python."""
    config = VENV / "pyvenv.cfg"
    if not config.exists():
        return False
    match = re.search(rb"^version\w* = (\d+)\.(\d+)", config.read_bytes(), re.MULTILINE)
    if not match:
        return False
    return (int(match[1]), int(match[2])) != sys.version_info[:2]


def create_environment() -> None:
    """Makes .venv, and installs the build of torch that suits the machine."""
    check_python()
    clear = ["--clear"] if made_by_another_python() else []  # or the other Python's packages and links would stay
    if not succeeds(sys.executable, "-m", "venv", *clear, VENV):
        sys.exit(f'"{VENV}" could not be made. On Debian and Ubuntu, install the package python3-venv.')
    install(["--upgrade", "pip"])  # the one that comes with an early Python 3.11 cannot read PyTorch's index
    cuda = cuda_build()
    install(*torch_choices(sys.platform, cuda))
    if cuda and sys.platform == "win32":
        install([WINDOWS_TRITON])


def name_missing_tools() -> None:
    """On a machine with an NVIDIA card, tells the user which system tools Triton lacks."""
    missing = missing_for_triton() if cuda_build() else None
    if missing:
        print(f"Notice: {missing}. Until then, jobs run without the 8-bit kernels, and slowly.", file=sys.stderr)


def set_up(requirements: list[str]) -> None:
    """Creates .venv and installs the requirements files, where that is not done yet.

    A stamp file is written after each stage, so an interrupted set-up carries on and a finished one is skipped.
    """
    created = VENV / "torch.stamp"
    # A set-up that never finished may have failed because of its Python. One that did finish serves any Python.
    is_retry = made_by_another_python() and not (VENV / f"{requirements[0]}.stamp").exists()
    if is_retry or not (created.exists() and PYTHON.exists()):
        create_environment()
        for stamp in VENV.glob("*.stamp"):
            stamp.unlink()
        created.touch()
    for name in requirements:
        stamp = VENV / f"{name}.stamp"
        digest = hashlib.sha256((ROOT / name).read_bytes()).digest()
        if not stamp.exists() or stamp.read_bytes() != digest:
            install(["-r", str(ROOT / name)])
            stamp.write_bytes(digest)
            name_missing_tools()


def main(arguments: list[str]) -> int:
    """Sets up, then runs the program or its tests in .venv."""
    if arguments[:1] == ["test"]:
        set_up(["requirements.txt", "requirements-dev.txt"])
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", *arguments[1:]]
    else:
        set_up(["requirements.txt"])
        command = [str(PYTHON), str(ROOT / "wgp.py"), *arguments]
    if sys.platform != "win32":
        os.execv(PYTHON, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the child receives Ctrl+C too, and decides the exit status
    return subprocess.call(command)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
