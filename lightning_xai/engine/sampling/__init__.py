"""The user's data: which samples and splits are audited, and on which rank."""
