"""Map statistics."""
