"""Pure maths on tensors and arrays."""
