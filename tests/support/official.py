"""ComfyUI's official workflows, and a server on which their files exist."""

import json
import re

import pytest

from comfy_sear.headless.scratch_install import Server
from support import GPU, ROOT

FOLDER = ROOT / ".dev/newest-docs/comfyui_workflow_templates_json/templates"
needs_templates = pytest.mark.skipif(not FOLDER.exists(), reason="`scripts/dev.py test` installs them")
EDITOR_NODES = {"Note", "MarkdownNote", "Reroute", "PrimitiveNode"}
MEDIA = re.compile(r"[^/\\\n]{1,200}\.(png|jpe?g|webp|mp4|webm|mov|mp3|wav|flac|glb)")
# The folder from which each stock node takes its files.
FOLDERS = {
    "UNETLoader": "diffusion_models", "VAELoader": "vae", "LoraLoader": "loras", "LoraLoaderModelOnly": "loras",
    "CLIPLoader": "text_encoders", "DualCLIPLoader": "text_encoders", "QuadrupleCLIPLoader": "text_encoders",
    "CheckpointLoaderSimple": "checkpoints", "ImageOnlyCheckpointLoader": "checkpoints",
    "LTXVAudioVAELoader": "checkpoints", "LTXAVTextEncoderLoader": "checkpoints", "CLIPVisionLoader": "clip_vision",
    "LatentUpscaleModelLoader": "latent_upscale_models", "ModelPatchLoader": "model_patches",
    "ControlNetLoader": "controlnet", "AudioEncoderLoader": "audio_encoders", "UpscaleModelLoader": "upscale_models",
    "StyleModelLoader": "style_models",
}  # fmt: skip


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def graphs(workflow):
    return [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]


def nodes_of(workflow):
    return [node for graph in graphs(workflow) for node in graph["nodes"]]


def runnable(known_types):
    """The names of the workflows that have only these nodes."""
    for path in sorted(FOLDER.glob("*.json")):
        if isinstance(workflow := json.loads(path.read_bytes()), dict) and "nodes" in workflow:
            own = {graph.get("id") for graph in graphs(workflow)} | EDITOR_NODES
            if all(node["type"] in known_types or node["type"] in own for node in nodes_of(workflow)):
                yield path.stem


def files_of(server, prompt):
    """Where an API workflow's model files and pictures belong."""
    for node in prompt.values():
        for name, value in node["inputs"].items():
            if isinstance(value, str) and MEDIA.fullmatch(value):
                yield server.base / "input" / value
            elif str(value).endswith((".safetensors", ".gguf", ".pth", ".ckpt")) and node["class_type"] in FOLDERS:
                folder = "text_encoders" if name == "text_encoder" else FOLDERS[node["class_type"]]
                yield server.base / "models" / folder / value


def touch(*paths):
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def server(base, *extra_nodes):
    nodes = [ROOT / "tests/support" / f"{name}.py" for name in ("validating", "probe_nodes", *extra_nodes)]
    return Server(base, ["--fp32-unet", "--fp32-vae", *([] if GPU else ["--cpu"])], nodes, {"TRITON_INTERPRET": "0"})


def without_fuse_nodes(prompt):
    """The prompt with each Fuse node as a mark on the links through it, since their ids differ between two forms."""
    fuses = {key: node for key, node in prompt.items() if node["class_type"].startswith("SearFuse")}

    def traced(value):
        if isinstance(value, list) and value[0] in fuses:
            fuse = fuses[value[0]]
            return [fuse["class_type"], traced(fuse["inputs"].get("model") or fuse["inputs"]["vae"])]
        return value

    return {
        key: (node["class_type"], {name: traced(value) for name, value in node["inputs"].items()})
        for key, node in prompt.items()
        if key not in fuses
    }
