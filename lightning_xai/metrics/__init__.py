"""Maths that several audits share."""
