"""Registers the demo's gymnasium environments, and prints at import as LIBERO does."""

import baton_sim.gym  # noqa: F401

print("simulator banner")
