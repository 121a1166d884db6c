"""Text: from files to documents, splits and tokens."""
