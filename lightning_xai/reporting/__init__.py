"""The report and its outputs: terminal, page, loggers."""
