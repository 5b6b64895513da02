"""How many CPU threads a Ray worker's ComfyUI gets."""

import os

import ray

VARIABLE = "OMP_NUM_THREADS"


def threads_for_worker(callers: str | None) -> str:
    """The user's value, or else the machine's cores divided among its GPUs.

    Ray has set the variable in this process, to the CPUs that the actor reserved, which are none on a GPU. The user's
    value shows only in the process that started this one.
    """
    import psutil  # which ComfyUI brings, and the caller may lack

    context, parent = ray.get_runtime_context(), psutil.Process().parent()
    inherited = parent.environ() if parent else {}
    if chosen := context.runtime_env.env_vars().get(VARIABLE) or inherited.get(VARIABLE) or callers:
        return str(chosen)
    machine = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    cores = machine.get("CPU") or os.cpu_count() or 1
    return str(max(1, int(cores // max(1, machine.get("GPU", 0)))))
