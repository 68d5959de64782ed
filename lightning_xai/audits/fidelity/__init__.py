"""Surrogate fidelity."""
