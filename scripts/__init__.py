"""Tools for working on dsec. Not installed."""
