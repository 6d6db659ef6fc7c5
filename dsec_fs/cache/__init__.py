"""The path of a read: the block cache, then peers, then the origin. docs/mount.md describes it."""
