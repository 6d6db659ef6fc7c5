"""Many sandboxes behind one HTTP API: the node."""
