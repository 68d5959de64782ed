"""The early-warning detector, for the audit and for deployment."""
