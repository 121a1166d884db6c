"""Where a module's parameters lie while it is built: in files, or nowhere. This needs PyTorch."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import is_lazy

_LEAST_BYTES, _MOST_IN_MEMORY = 1 << 20, 64 << 20
has_values = ContextVar("has_values", default=True)


@contextmanager
def in_files(folder: Path) -> Iterator[None]:
    """Beyond the first few, parameters move to mapped files, which the system pages in and out.

    A copied layer's parameters are never registered, so they move when the layer is.
    """
    sizes: dict[int, int] = {}

    def move(module: Any, name: str, parameter: Any) -> None:
        if is_lazy(parameter) or parameter.is_meta or parameter.nbytes < _LEAST_BYTES:
            return
        sizes[id(parameter)] = parameter.nbytes
        if (
            sum(sizes.values()) > _MOST_IN_MEMORY
            and parameter.is_contiguous()
            and not parameter.is_shared()
        ):
            parameter.data = _mapped_like(parameter, folder).copy_(parameter.data)

    def move_all(parent: Any, name: str, module: Any) -> None:
        for parameter in module.parameters() if module is not None else ():
            move(module, name, parameter)

    folder.mkdir(parents=True, exist_ok=True)
    with (
        register_module_parameter_registration_hook(move),
        register_module_module_registration_hook(move_all),
    ):
        yield


def _mapped_like(x: Any, folder: Path) -> Any:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".draft-") as file:
        if hasattr(os, "posix_fallocate"):  # or a full disk would end the process by a signal
            os.posix_fallocate(file.fileno(), 0, x.nbytes)
        return torch.from_file(file.name, True, x.numel(), dtype=x.dtype).view(x.shape)


@contextmanager
def without_values() -> Iterator[None]:
    """Parameters have only shapes, and initialising them costs nothing. Buffers are real."""

    def on_meta(module: Any, name: str, parameter: Any) -> Any:
        if is_lazy(parameter) or parameter.is_meta or not any(parameter.stride()):
            return None
        return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    token = has_values.set(False)
    try:
        with register_module_parameter_registration_hook(on_meta):
            yield
    finally:
        has_values.reset(token)


def runnable(module: Any) -> Any:
    """Without values, each of its parameters becomes a single zero that is repeated."""
    for parameter in (x for x in module.parameters() if x.is_meta and not has_values.get()):
        zeros = torch.zeros((), dtype=parameter.dtype, device="cpu").expand(parameter.shape)
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(zeros, parameter.requires_grad))
    return module
