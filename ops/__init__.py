"""The ops. Each module declares one: its candidates, its buckets and its sampled float64 reference.

`OP` is the declaration, and `run(settings, *arguments)` takes the arguments of the op's torch path in fused/.
"""
