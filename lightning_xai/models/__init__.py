"""Ready-made LightningModules."""
