"""The kinds of distribution shift, and the corruptions."""
