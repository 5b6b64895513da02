"""The libraries that kernels run on. To add one, put its record in the table and name its candidates NAME.anything.

The doctor lists them in a process that must survive a broken torch, so these modules import it only inside functions.
"""

from .attention_packages import FLASH, SAGE
from .cuda import CUDA
from .kitchen import KITCHEN
from .pytorch import TORCH
from .record import Backend
from .triton import TRITON

# In the order of the report and of the nodes' `backend` input.
TABLE: dict[str, Backend] = {backend.name: backend for backend in (TRITON, KITCHEN, TORCH, CUDA, FLASH, SAGE)}


def shown() -> dict[str, Backend]:
    return {name: backend for name, backend in TABLE.items() if not backend.optional or backend.version()}
