"""What all other folders share: Probe, Subject, Inputs, the base classes and the shapes of results."""
