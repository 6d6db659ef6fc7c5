"""Runs a Dockerfile through buildah, within what a container sandbox may use and reach."""

from dsec_vmm.builds.buildah import Recipe
from dsec_vmm.builds.image import build_image

__all__ = ["Recipe", "build_image"]
