"""Posts demo_workflow.json to a private ComfyUI, saves the picture and prints the kernel report.

demo.py OUTPUT_FOLDER [LANGUAGE_MODEL.gguf]

Given a language model, it also posts demo_text_workflow.json and prints the text.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from comfy_sear.bench import weights
from comfy_sear.host.locate import import_comfyui
from comfy_sear.host.server import Server

HERE = Path(__file__).parent


def write_models(base: Path) -> None:
    import_comfyui(base)
    from comfy_sear.bench import models

    def place(folder: str, name: str) -> Path:
        (base / "models" / folder).mkdir(parents=True)
        return base / "models" / folder / name

    weights.write_gguf(place("diffusion_models", "miniature-h3-Q4_K.gguf"), models.miniature_h3(), "Q4_K")
    weights.write_gguf(place("text_encoders", "miniature-t5-Q8_0.gguf"), models.miniature_t5(), "Q8_0")
    weights.write_lora(place("loras", "miniature-h3-lora.safetensors"), models.miniature_h3())


def workflow(name: str) -> dict[str, Any]:
    graph: dict[str, Any] = json.loads((HERE / name).read_text(encoding="utf-8"))
    return graph


def generate_text(server: Server, model: Path | None) -> str:
    """What to tell the user."""
    if model is None or not model.is_file():
        return f"No text was generated: {f'{model} does not exist' if model else 'no language model was given'}."
    (server.base / "models" / "LLM").mkdir(exist_ok=True)
    shutil.copy(model, server.base / "models" / "LLM")
    graph = workflow("demo_text_workflow.json")
    graph["model"]["inputs"]["model_name"] = model.name
    print(f"Generating text with {model.name}.", flush=True)
    (text,) = server.run(graph)["show"]["text"]
    return f"Asked of {model.name}: {graph['generate']['inputs']['prompt']}\nIts answer: {text}"


def print_report(report: dict[str, Any]) -> None:
    print(f"\nKernel report for {report['device']['name']}")
    for name, backend in report["backends"].items():
        print(f"  {name} {backend['version']}: {backend['reason'] or 'available'}")
    for op in report["ops"]:
        print(f"  {op['op']:<9}{op['chosen']:<22}{op['calls']:>4} calls  {op['key']}")


def main() -> None:
    output, language_model = Path(sys.argv[1]), Path(sys.argv[2]) if len(sys.argv) > 2 else None
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sear-demo-", ignore_cleanup_errors=True) as folder:
        base = Path(folder)
        write_models(base)
        with Server(base, [] if torch.cuda.is_available() else ["--cpu"], [HERE / "demo_nodes.py"]) as server:
            print(f"ComfyUI is up at {server.url}; posting the workflow.", flush=True)
            results = server.run(workflow("demo_workflow.json"))
            text = generate_text(server, language_model)
        shutil.copy(base / "output" / results["save"]["images"][0]["filename"], output / "picture.png")
    (report,) = results["report"]["text"]
    (output / "report.json").write_text(report, encoding="utf-8")
    print_report(json.loads(report))
    print(f"\nSaved {output / 'picture.png'}, and the whole report as {output / 'report.json'}.")
    print("The weights are random, so the picture is noise.")
    print(f"\n{text}")


if __name__ == "__main__":
    main()
