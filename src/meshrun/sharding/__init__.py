"""Meshes and sharding plans: pure functions on plain data, with no framework loaded."""
