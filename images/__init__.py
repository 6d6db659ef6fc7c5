"""Recipes of the built-in images, one folder each. Installed as the package `dsec_images`."""
