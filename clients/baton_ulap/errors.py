from baton_client.errors import BatonError


class TrainingError(BatonError, ValueError):
    """The data or the options cannot make a predictor. The message says what to change."""
