"""Prefect's server and deployments, and MLflow's UI."""
