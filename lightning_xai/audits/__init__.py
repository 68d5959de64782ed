"""The audits: a module or a package for each, with its findings and its own maths."""
