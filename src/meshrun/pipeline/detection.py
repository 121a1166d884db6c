"""Which engine can use which of this machine's devices."""

from importlib import metadata

from meshrun.engines import ENGINES, EngineInfo
from meshrun.hardware.devices import Device, find_devices
from meshrun.hardware.machine import KINDS, EngineSupport, Hardware


def detect_hardware() -> Hardware:
    devices = find_devices()
    return Hardware(devices, {name: _support(info, devices) for name, info in ENGINES.items()})


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _support(engine: EngineInfo, devices: list[Device]) -> EngineSupport:
    present = [kind for kind in KINDS if any(device.kind == kind for device in devices)]
    unusable = {
        kind: f"its plugin is not installed; run `uv pip install '{requirement}'`"
        for kind, (packages, requirement) in engine.plugins.items()
        if kind in present and not any(map(installed_version, packages))
    }
    usable = [kind for kind in present if kind not in unusable]
    return EngineSupport(installed_version(engine.package), usable, unusable)
