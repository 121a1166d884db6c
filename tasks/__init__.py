"""Prefect tasks: what is retried, and what is shown."""
