"""How a Subject runs the user's model without changing it."""
