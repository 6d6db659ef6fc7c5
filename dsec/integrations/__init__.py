"""Adapters for agent harnesses: `harbor`, `inspect` and `mini_swe_agent`. Each needs the extra of its name."""
