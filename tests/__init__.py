"""A real package, so that the `tests` package which draccus installs cannot shadow it."""
