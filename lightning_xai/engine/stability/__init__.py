"""Stability certificates, for the audit and for `certify`."""
