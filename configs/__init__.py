"""The shipped configs, usable by name."""
