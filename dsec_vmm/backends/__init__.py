"""The ways to run a sandbox. Nothing outside this package asks which one it has."""
