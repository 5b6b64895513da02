"""Runs demo_workflow.json with `comfy-sear run`, saves the picture and prints the kernel report.

demo.py OUTPUT_FOLDER [LANGUAGE_MODEL.gguf]
demo.py --prepare BASE_FOLDER

Given a language model, it also runs demo_text_workflow.json and prints the text. --prepare only writes the models
and the node that demo_workflow.json needs, in a folder for ComfyUI's --base-directory.
"""

import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from comfy_sear import cli
from comfy_sear.bench import weights
from comfy_sear.headless.locate import import_comfyui

HERE = Path(__file__).parent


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


def print_report(report: dict[str, Any]) -> None:
    print(f"\nKernel report for {report['device']['name']}")
    for name, backend in report["backends"].items():
        print(f"  {name} {backend['version']}: {backend['reason'] or 'available'}")
    for op in report["ops"]:
        print(f"  {op['op']:<9}{op['chosen']:<22}{op['calls']:>4} calls  {op['key']}")


def main(output: Path, model: Path | None = None) -> None:
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="sear-demo-", ignore_cleanup_errors=True) as folder:
        base = Path(folder)
        write_files(base)
        if model is not None and model.is_file():
            question = write_text_workflow(base, model)
            results = run(base, [HERE / "demo_workflow.json", base / "text.json"])
            answer = (results / "text" / "show.txt").read_text(encoding="utf-8")
            text = f"Asked of {model.name}: {question}\nIts answer: {answer}"
        else:
            results = run(base, [HERE / "demo_workflow.json"])
            text = f"No text was generated: {f'{model} does not exist' if model else 'no language model was given'}."
        shutil.copy(results / "demo_workflow" / "sear_00001_.png", output / "picture.png")
        shutil.copy(results / "demo_workflow" / "report.json", output)
    print_report(json.loads((output / "report.json").read_bytes()))
    print(f"\nSaved {output / 'picture.png'}, and the whole report as {output / 'report.json'}.")
    print("The weights are random, so the picture is noise.")
    print(f"\n{text}")


if __name__ == "__main__":
    if sys.argv[1] == "--prepare":
        write_files(Path(sys.argv[2]))
    else:
        main(*map(Path, sys.argv[1:]))
