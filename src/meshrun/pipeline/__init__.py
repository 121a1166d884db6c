"""The steps, as plain functions. Prefect's tasks, DVC's stages and the CLI all call these."""
