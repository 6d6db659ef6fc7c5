"""Holding more sandboxes than the node's memory could promise. See docs/density.md.

`books`, `queue`, `ladder` and `forecast` are policy: plain data, with the clock passed in. `steward` and `spares`
carry it out on a host.
"""
