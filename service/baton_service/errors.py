class SetupError(Exception):
    """Baton cannot start as asked. The message says what to change."""


class Untuned(Exception):
    """Our pass for a family does not cover this checkpoint, so LeRobot's code must run it. The message says why."""
