"""Sanity checks of explainers."""
