def slowness(box, patience):
    """What to multiply a time-out by. Without KVM even a `fullvm` outside the lab is emulated."""
    return max(patience, 5) if getattr(box, "notice", None) else patience
