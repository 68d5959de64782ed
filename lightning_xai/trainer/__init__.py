"""Lightning's hooks: which audits are due, what they take from the Trainer, and what they log."""
