"""Every guess about the user's model and data. `detect` makes them and returns a filled-in Adapter."""
