"""Early warning and its detector."""
