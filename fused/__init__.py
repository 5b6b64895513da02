"""Kernels: tensors in, tensors out.

`<op>.py` holds an op's plain torch path, and `<op>_triton.py` its Triton kernels. Only the latter import Triton,
and nothing imports them before a kernel is first called.
"""
