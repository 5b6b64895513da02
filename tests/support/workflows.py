"""Building API workflows, and running them on a real ComfyUI server."""

import json

import safetensors.torch

from comfy_sear.headless.scratch_install import Server
from support import GPU, ROOT

PROBE_NODES = [ROOT / "tests/support/probe_nodes.py", ROOT / "bench/server_nodes.py"]
RUN_NODES = ROOT / "tests/support/run_nodes.py"


def node(class_type, **inputs):
    """An input may be another node, which stands for its first output."""
    return {"class_type": class_type, "inputs": inputs}


def flatten(*outputs):
    graph, ids = {}, {}

    def add(item):
        if id(item) not in ids:
            inputs = {
                key: [add(value), 0] if isinstance(value, dict) else value for key, value in item["inputs"].items()
            }
            ids[id(item)] = str(len(ids))
            graph[ids[id(item)]] = {**item, "inputs": inputs}
        return ids[id(item)]

    return graph, [add(output) for output in outputs]


def sampler(model, width, latent, tokens=16, steps=2):
    text = node("SearBenchConditioning", width=width, tokens=tokens)
    options = {"seed": 3, "steps": steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return node("KSampler", model=model, positive=text, negative=text, latent_image=latent, **options)


def with_lora(model, name):
    return node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=0.9)


class ProbedServer(Server):
    def __init__(self, base, *flags):
        extra_nodes = [*PROBE_NODES, RUN_NODES, ROOT / "scripts/demo_nodes.py"]
        flags = [*flags, *([] if GPU else ["--cpu"])]
        environment = {"TRITON_INTERPRET": "0", "SEAR_CACHE_DIR": ""}
        super().__init__(base, flags, extra_nodes, environment, pack_name="any näme-1.0")

    def place(self, folder, name):
        (self.base / "models" / folder).mkdir(parents=True, exist_ok=True)
        return self.base / "models" / folder / name

    def compute(self, value):
        """The value's tensor, and the kernel report taken after it."""
        graph, (saved, report) = flatten(node("SaveTensor", value=value), node("SearKernelReport", after=value))
        outputs = self.run(graph)
        return safetensors.torch.load_file(outputs[saved]["path"][0])["value"], json.loads(outputs[report]["text"][0])


def new_work(before, after):
    """The ops that were called between two reports."""
    earlier = [(op["op"], op["key"], op["backend"], op["calls"]) for op in before["ops"]]
    return [op for op in after["ops"] if (op["op"], op["key"], op["backend"], op["calls"]) not in earlier]


def fusion_states(report, last=None):
    """Of the VAEs and diffusion models, or only of the `last` few, on a server that other tests share."""
    models = sorted({block["instance"] for block in report["blocks"] if block["block"] != "token graph"})
    blocks = (block for block in report["blocks"] if block["block"] != "step graph")
    return {block["status"] for block in blocks if block["instance"] in models[-last if last else 0 :]}


def assert_accepted(server, workflow, paths):
    """With empty files at these paths."""
    try:
        for path in paths:
            path.touch(exist_ok=False)
        # ComfyUI runs a prompt if any one output is valid, and only lists the faults of the others.
        assert server.request("/prompt", {"prompt": workflow})["node_errors"] == {}
        server.run({"last": node("PreviewAny", source="the queue is empty")})
    finally:
        for path in paths:
            path.unlink()
