"""Containers, through runc."""
