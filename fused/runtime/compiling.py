"""Whether kernels are being compiled ahead of their use. A launch then only starts its compile, on these threads."""

from concurrent.futures import Executor
from contextvars import ContextVar

COMPILERS: ContextVar[Executor | None] = ContextVar("sear_compilers", default=None)
