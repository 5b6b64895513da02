import gc
import sys

import psutil
import pytest
import torch

from comfy_sear.host.packed.pages import copy_to_own_pages


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is a clone")
def test_dropped_copies_leave_no_ram_behind():
    def private():
        ram = psutil.Process().memory_info()
        return ram.rss - ram.shared

    layer = torch.randint(256, (3072, 1728), dtype=torch.uint8)
    torch.empty(30 << 20, dtype=torch.uint8)  # once it has freed this, glibc takes all smaller blocks from its heap
    gc.collect()
    before = private()
    copies, survivors = zip(*((copy_to_own_pages(layer), bytearray(1 << 20)) for _ in range(40)), strict=True)
    assert all(torch.equal(copy, layer) for copy in copies)
    held = private()
    del copies
    assert min(held - before, held - private()) > 38 * layer.nbytes and survivors
