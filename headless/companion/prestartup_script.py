"""ComfyUI runs this once it has set its folders, and before it imports torch."""

import contextlib
import os
import shutil
import threading
import time

import folder_paths
import psutil
from comfy.cli_args import args

SCRATCH = os.environ["SEAR_RUN_SCRATCH"]


def end_with(owner_id: int) -> None:
    """An owner that was killed cannot stop this process, which would keep the GPU's memory for good."""
    with contextlib.suppress(psutil.NoSuchProcess):
        owner = psutil.Process(owner_id)
        while owner.is_running() and owner.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(SCRATCH, ignore_errors=True)
    os._exit(1)


threading.Thread(target=end_with, args=(int(os.environ["SEAR_RUN_OWNER"]),), daemon=True).start()

# --output-directory would also hide the models that the user has saved under the usual output folder.
if not args.output_directory:
    folder_paths.set_output_directory(os.path.join(SCRATCH, "output"))
