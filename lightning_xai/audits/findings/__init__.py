"""What each audit's numbers become: figures, examples and sentences."""
