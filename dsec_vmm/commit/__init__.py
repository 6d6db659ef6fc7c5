"""A sandbox's changes as a layer and an image. docs/commit.md describes it."""
