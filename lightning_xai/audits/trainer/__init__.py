"""Audits inside a Trainer: when they run, what they take from it and what they log."""
