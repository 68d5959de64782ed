"""How an input divides into features, and how one is masked."""
