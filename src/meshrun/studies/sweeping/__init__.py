"""`meshrun sweep`: search settings with Optuna, and choose among them on validation."""
