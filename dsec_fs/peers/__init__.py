"""Mounts that share what they have fetched. docs/peers.md describes the protocol."""
