"""What this machine has, found from local signs alone: no framework and no network."""
