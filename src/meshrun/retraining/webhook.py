"""Tell people of promotions, failures and strings of rejections."""

import html
import logging
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from meshrun.config.params import Params
from meshrun.config.retraining import is_web_address
from meshrun.config.workspace import Workspace
from meshrun.errors import InputError
from meshrun.progress import log

VARIABLE = "MESHRUN_WEBHOOK"
_PAUSES = (0, 2, 8)


class Webhook:
    """Its address is often its password, so only the host is ever shown."""

    def __init__(self, experiment: str) -> None:
        self._experiment = experiment
        self.url = os.environ.get(VARIABLE, "").strip() or None
        if self.url and not is_web_address(self.url):
            raise InputError(f"{VARIABLE} should be an http:// or https:// URL.")

    def follow(self, workspace: Workspace) -> None:
        """Take the experiment's own address, so that even a mistake in its other keys is told."""
        with suppress(InputError):
            settings = Params.read(workspace).retraining(self._experiment)
            self.url = (settings and settings.webhook) or self.url

    def send(self, event: str, text: str, details: Mapping[str, Any] = {}) -> None:
        """A message that cannot be delivered is a warning: it never costs a decision."""
        if not self.url:
            return
        import httpx

        logging.getLogger("httpx").setLevel(logging.WARNING)  # it logs each address
        # Slack and its like read <, > and & as markup, with which a class's name could ping people.
        shown = html.escape(f"meshrun: {self._experiment}: {text}", quote=False)
        body = {"version": 1, "event": event, "experiment": self._experiment, "text": shown}
        host = urlsplit(self.url).hostname
        local = host in ("127.0.0.1", "localhost", "::1")  # which a proxy cannot reach
        for pause in _PAUSES:
            time.sleep(pause)
            try:
                answer = httpx.post(
                    self.url, json=body | dict(details), timeout=10, trust_env=not local
                )
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                problem = type(error).__name__
                continue
            if answer.is_success:
                return
            problem = f"status {answer.status_code}"
            if not (answer.is_server_error or answer.status_code == 429):
                break
        log.warning("The webhook at %s did not take the message: %s.", host, problem)
