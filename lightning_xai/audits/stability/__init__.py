"""Soft stability, its certificates and smoothing."""
