"""What must not leave the machine: third-party telemetry, and credentials in URLs."""

import os
import re

_TELEMETRY_OFF = {
    "DO_NOT_TRACK": "true",
    "DVC_NO_ANALYTICS": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",  # libtpu's, which JAX and torch_xla switch on
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}


def switch_telemetry_off() -> None:
    """For this process and its children. A variable that the user has set is left alone."""
    for name, value in _TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)


def redact(text: str) -> str:
    """Drop the user, password and query from every URL in `text`."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
