"""Data sources, downloads, and prepared data sets."""
