"""The workspace and its params.yaml."""
