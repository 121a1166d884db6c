"""meshrun's messages in Prefect's log."""

import logging

from meshrun.errors import MeshrunError
from meshrun.progress import log


def log_to_prefect() -> None:
    """Show meshrun's progress in the log of the running task, and its errors without tracebacks."""
    from prefect.logging.handlers import APILogHandler

    log.setLevel(logging.INFO)
    if not any(isinstance(handler, APILogHandler) for handler in log.handlers):
        handler = APILogHandler()
        handler.addFilter(_in_a_run)
        log.addHandler(handler)
    for name in ("prefect.flow_runs", "prefect.task_runs"):
        logging.getLogger(name).addFilter(_without_traceback)


def _in_a_run(record: logging.LogRecord) -> bool:
    from prefect.context import FlowRunContext

    return FlowRunContext.get() is not None


def _without_traceback(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, MeshrunError):
        record.exc_info = None
    return True
