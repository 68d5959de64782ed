"""Refusals that a validation step could still settle."""


class Doubt(ValueError):
    """Several readings of the model or the batch fit."""


class Uncallable(Doubt, TypeError):
    """No known way to call the model works."""
