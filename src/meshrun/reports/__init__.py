"""Pictures and tables of plans and results."""
