"""Many nodes as one. `base.py` is what the rest of a node sees; `deeds.py` has the invariants."""
