"""Retrain when something has changed, and promote only a model that has earned it."""
