"""Simulated robots on Meta-World: the demo, and the recipe of its models."""
