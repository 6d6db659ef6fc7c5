"""Blobs: one content-addressed store, and the mount that shows each blob as a file."""
