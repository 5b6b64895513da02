"""The benchmark. Each suite is a module whose `run` yields rows, having checked each result before timing it."""

SUITES = ("flux", "h3", "kernels")
