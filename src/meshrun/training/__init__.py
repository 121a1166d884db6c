"""The one training loop, and the run folder that it writes.

This is what workers run, so it imports none of Prefect, MLflow, DVC or pydantic.
"""
