"""The ops. Each module declares one: its candidates, its buckets, its sampled float64 reference and its examples.

`OP` is the declaration, and `run(settings, *arguments)` takes the fields of the op's named tuple in fused/.
"""
