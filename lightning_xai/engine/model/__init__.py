"""The user's model: how it is called, read and differentiated, and left as it was."""
