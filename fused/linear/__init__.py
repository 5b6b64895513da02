"""The linear layer on packed weights."""
