"""Tests and intervals, as pure functions of counts and measurements."""
