"""A language model's step for one token."""
