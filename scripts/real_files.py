"""llama.cpp's own tools, for the scripts that make GGUF files of trained weights."""

import subprocess
import sys
from pathlib import Path


def run(*command: str | Path) -> str:
    """All that the command printed. Exits if it fails."""
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def convert(llama_cpp: Path, source: Path, target: Path) -> None:
    run(sys.executable, llama_cpp / "convert_hf_to_gguf.py", source, "--outfile", target, "--outtype", "f16")
