"""JAX's cache of compiled programs, with a checksum on each.

JAX's own writes an entry in place, so a kill can truncate it, and never replaces a damaged one.
"""

from contextlib import AbstractContextManager
from pathlib import Path

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from meshrun.cache_files import read_cached, write_cached
from meshrun.models.keras.interception import replaced


class _Checked(CacheInterface):
    def __init__(self, folder: Path) -> None:
        self._path = folder

    def get(self, key: str) -> bytes | None:
        return read_cached(self._path / key)

    def put(self, key: str, value: bytes) -> None:
        write_cached(self._path / key, value)


def bypassed() -> AbstractContextManager[None]:
    """Whatever is compiled in this block is not read from any cache."""
    return replaced({(compilation_cache, "get_executable_and_time"): lambda *_, **__: (None, None)})


def use(folder: Path) -> None:
    jax.config.update("jax_compilation_cache_dir", str(folder))
    compilation_cache.get_file_cache = lambda path: (_Checked(Path(path)), path)
