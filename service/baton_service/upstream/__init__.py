"""Policies that another server runs, reached by openpi's protocol."""
