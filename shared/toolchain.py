"""Finds the system tools that Triton needs and pip cannot install.

`start.py` runs this before anything is installed, so it imports only the standard library.
"""

from __future__ import annotations  # an old Python must get as far as being refused

import os
import shutil
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

OLDEST_RUNTIME = 14, 42  # of Visual C++: the oldest that triton-windows is known to work with
# The runtime's installers have used both of these registry keys.
_RUNTIME_KEYS = [
    rf"{root}\Microsoft\VisualStudio\14.0\VC\Runtimes\x64" for root in ("SOFTWARE", r"SOFTWARE\Wow6432Node")
]


def missing_for_triton() -> str | None:
    """What to install, as a sentence without its full stop, or None if nothing is missing."""
    missing = _missing_on_windows() if sys.platform == "win32" else _missing_on_linux()
    return f"Triton needs {' and '.join(missing)}" if missing else None


def _missing_on_linux() -> list[str]:
    """The missing tools on Linux, where Triton compiles a small C launcher for each kernel."""
    missing = []
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        missing.append("a C compiler (install the package gcc)")
    if not _has_python_header():
        version = f"python{sys.version_info[0]}.{sys.version_info[1]}"
        missing.append(f"Python.h (install the package {version}-dev, or {version}-devel on Fedora)")
    return missing


def _missing_on_windows() -> list[str]:
    """The missing tools on Windows, where triton-windows brings its own compiler."""
    missing = []
    if _visual_cpp_runtime() < OLDEST_RUNTIME:
        missing.append("a current Visual C++ runtime (install https://aka.ms/vs/17/release/vc_redist.x64.exe)")
    if not _has_python_header():
        missing.append("Python's folders include and libs (use the Python of python.org, not an embedded one)")
    return missing


def _has_python_header() -> bool:
    scheme = "nt" if os.name == "nt" else "posix_prefix"  # Debian's own scheme points into /usr/local
    return Path(sysconfig.get_path("include", scheme), "Python.h").is_file()


def _visual_cpp_runtime() -> tuple[int, int]:
    """The installed version, or (0, 0)."""
    found = [(0, 0)]
    if sys.platform == "win32":
        import winreg

        for path in _RUNTIME_KEYS:
            with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
                found.append((winreg.QueryValueEx(key, "Major")[0], winreg.QueryValueEx(key, "Minor")[0]))
    return max(found)
