"""Kernels: tensors in, tensors out.

`<op>.py` holds an op's plain torch path, `<op>_triton.py` its Triton kernels, and `<op>_cuda.py` what starts those of
a `.cu` file. Only the last two import a compiler, and nothing imports them before a kernel is first called.
"""
