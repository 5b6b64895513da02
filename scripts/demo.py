"""Runs the demo's workflows with `comfy-sear run`, and says what came of them.

demo.py OUTPUT_FOLDER [LANGUAGE_MODEL.gguf]
demo.py --prepare BASE_FOLDER

demo_photo_workflow.json takes a photograph through a trained VAE, demo_workflow.json samples a miniature model from a
GGUF file, and demo_text_workflow.json asks the language model a question. --prepare only writes the models and the node
that demo_workflow.json needs, in a folder for ComfyUI's --base-directory.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import skimage.data
from PIL import Image

from comfy_sear import cli
from comfy_sear.bench import weights
from comfy_sear.headless.locate import import_comfyui

HERE = Path(__file__).parent
VAE = "stabilityai/sd-vae-ft-mse"


def write_files(base: Path) -> None:
    import_comfyui(base)
    from comfy_sear.bench import models

    def place(folder: str, name: str) -> Path:
        (base / "models" / folder).mkdir(parents=True, exist_ok=True)
        return base / "models" / folder / name

    weights.write_gguf(place("diffusion_models", "miniature-h3-Q4_K.gguf"), models.miniature_h3(), "Q4_K")
    weights.write_gguf(place("text_encoders", "miniature-t5-Q8_0.gguf"), models.miniature_t5(), "Q8_0")
    weights.write_lora(place("loras", "miniature-h3-lora.safetensors"), models.miniature_h3())
    (base / "custom_nodes").mkdir(exist_ok=True)
    shutil.copy(HERE / "demo_nodes.py", base / "custom_nodes")


def write_photo_files(base: Path) -> bool:
    """Whether the VAE could be downloaded. The photograph is NASA's, and in the public domain."""
    try:
        vae = huggingface_hub.hf_hub_download(VAE, "diffusion_pytorch_model.safetensors")
    except OSError:
        return False
    for folder in ("models/vae", "input"):
        (base / folder).mkdir(exist_ok=True)
    shutil.copy(vae, base / "models" / "vae" / "sd-vae-ft-mse.safetensors")
    Image.fromarray(skimage.data.astronaut()).save(base / "input" / "astronaut.png")
    return True


def write_text_workflow(base: Path, model: Path) -> str:
    """Its question."""
    (base / "models" / "LLM").mkdir()
    shutil.copy(model, base / "models" / "LLM")
    graph = json.loads((HERE / "demo_text_workflow.json").read_bytes())
    graph["model"]["inputs"]["model_name"] = model.name
    (base / "text.json").write_text(json.dumps(graph), encoding="utf-8")
    return str(graph["generate"]["inputs"]["prompt"])


def run(base: Path, workflows: list[Path]) -> Path:
    """The folder of results."""
    flags = ["--base-directory", str(base), "--disable-api-nodes"]
    with contextlib.redirect_stdout(io.StringIO()):  # the paths that it prints are about to be deleted
        if status := cli.main(["run", *map(str, workflows), "--out", str(base / "results"), "--", *flags]):
            sys.exit(status)
    return base / "results"


def kernels(report: dict[str, Any]) -> str:
    ours = sum(op["chosen"].startswith(("triton", "cuda")) for op in report["ops"])
    work = f"{len(report['ops'])} kinds of work on {report['device']['name']}"
    if reason := report["backends"]["triton"]["reason"]:
        return f"torch's did all {work}. Sear's own cannot run here: {reason}"
    return f"Sear's own were chosen for {ours} of {work}, and other libraries' for the rest."


def main(output: Path, model: Path | None = None) -> None:
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sear-demo-", ignore_cleanup_errors=True) as folder:
        base = Path(folder)
        write_files(base)
        photo = [HERE / "demo_photo_workflow.json"] if write_photo_files(base) else []
        question = write_text_workflow(base, model) if model is not None and model.is_file() else None
        results = run(base, [*photo, HERE / "demo_workflow.json", *([base / "text.json"] if question else [])])
        shutil.copy(results / "demo_workflow" / "report.json", output)
        print("\nModel: a miniature with random weights was loaded from a GGUF file, given a LoRA, and sampled.")
        if photo:
            shutil.copy(results / "demo_photo_workflow" / "sear_00001_.png", output / "picture.png")
            print(f"Picture: a photograph, beside what Sear Load VAE rebuilt from its latent: {output / 'picture.png'}")
        else:
            print(f"Picture: none, because {VAE} could not be downloaded from huggingface.co.")
        if model is not None and question:
            answer = (results / "text" / "show.txt").read_text(encoding="utf-8")
            print(f'Text: {model.name} was asked "{question}" It answered: {answer}')
        else:
            print(f"Text: none, because {f'{model} does not exist' if model else 'no language model was given'}.")
    print(f"Kernels: {kernels(json.loads((output / 'report.json').read_bytes()))}")
    print(f"The whole kernel report: {output / 'report.json'}")


if __name__ == "__main__":
    if sys.argv[1] == "--prepare":
        write_files(Path(sys.argv[2]))
    else:
        main(*map(Path, sys.argv[1:]))
