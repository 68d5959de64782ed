"""The one pass: choose samples, call the model, probe, gather."""
