"""Verifies an op's candidates on a real call, and times them."""
