"""torch_xla links against Python's shared library, which a static interpreter does not load."""

import ctypes
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from meshrun.errors import InputError

_VERSION = sysconfig.get_python_version()
_LIBRARY = f"libpython{_VERSION}.so.1.0"


@contextmanager
def importing_with_libpython(package: str) -> Iterator[None]:
    """uv's and conda's Pythons keep the library where the loader does not look."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        with suppress(OSError):
            ctypes.CDLL(str(Path(sys.base_prefix, "lib", _LIBRARY)))
    try:
        yield
    except ImportError as error:
        if _LIBRARY not in str(error):
            raise
        raise InputError(
            f"engine: {package} needs {_LIBRARY}. Install it (on Debian and Ubuntu: "
            f"`apt install libpython{_VERSION}`), or add its folder to LD_LIBRARY_PATH."
        ) from None
