"""The callbacks: what is measured, a file each."""
