"""Makes GGUF files of SmolLM2's trained weights with llama.cpp's own tools, and records what others compute from them.

real_smollm2.py LLAMA_CPP_SOURCE OUTPUT_FOLDER FILE...

Makes those of these files that are named, each from the ones above it:

smollm2-F16.gguf
expected.json              `prompts`: transformers' greedy continuations in float32
smollm2-wide-Q4_K_M.gguf   also adds `perplexity` to expected.json: llama-perplexity's figure, and the tokens it scored
"""

import json
import math
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import huggingface_hub
import numpy as np
import torch
import transformers
from real_files import convert, run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
F16, EXPECTED, WIDE = "smollm2-F16.gguf", "expected.json", "smollm2-wide-Q4_K_M.gguf"

# With whether the chat template applies. No continuation ends early, and each token wins by 0.04 or more.
PROMPTS = {
    "The capital of France is": False,
    "Describe a copper pan on a blue flame, photographed at dusk.": True,
    "def fibonacci(n):": False,
}
NEW_TOKENS = 24

TEXT = Path(__file__).parent.parent / "LICENSE"
CHUNKS, CHUNK_TOKENS = 2, 512
# K types need rows that are a multiple of 256 long. Zeros take the width from 576 to 768, and add heads to match.
WIDER = {576: 768, 192: 256}
SHARE = 576 / 768


def continuations(source: Path) -> list[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    found = []
    for text, template in PROMPTS.items():
        chat = [{"role": "user", "content": text}]
        whole = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) if template else text
        inputs = tokenizer(whole, return_tensors="pt")
        prompt = inputs.input_ids[0].tolist()
        new = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, len(prompt) :].tolist()
        continuation = {"generated_ids": new, "generated_text": tokenizer.decode(new)}
        found.append({"text": text, "template": template, "prompt_ids": prompt, **continuation})
    return found


def widen(source: Path, target: Path) -> None:
    """The same function: the norms' weights and epsilon make up for the zeros in each mean."""
    reader, writer = gguf.GGUFReader(source), gguf.GGUFWriter(target, "llama")
    for key, field in reader.fields.items():
        value = field.contents()
        if key.endswith((".embedding_length", ".head_count", ".head_count_kv")):
            value = round(value / SHARE)
        elif key.endswith("_epsilon"):
            value *= SHARE
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, value, *field.types)
    for tensor in reader.tensors:
        data = tensor.data * np.float32(math.sqrt(SHARE)) if tensor.name.endswith("norm.weight") else tensor.data
        writer.add_tensor(tensor.name, np.pad(data, [(0, WIDER.get(size, size) - size) for size in data.shape]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def perplexity(model: Path) -> dict[str, Any]:
    """Each chunk starts with an empty cache. Its tokens from index `first_scored` on are the ones predicted."""
    # One thread: llama.cpp's wait for each other by spinning, and slow tenfold when the cores are shared.
    options = ["--ctx-size", str(CHUNK_TOKENS), "--chunks", str(CHUNKS), "--threads", "1", "--device", "none"]
    printed = run("llama-perplexity", "--model", model, "--file", TEXT, "--no-warmup", *options)
    (value,) = re.findall(r"Final estimate: PPL = ([\d.]+)", printed)
    printed = run("llama-tokenize", "--model", model, "--file", TEXT, "--ids", "--no-parse-special")
    (listed,) = re.findall(r"^\[[\d, ]+\]$", printed, re.MULTILINE)
    chunks = np.reshape(json.loads(listed)[: CHUNKS * CHUNK_TOKENS], (CHUNKS, -1)).tolist()
    return {"value": float(value), "chunks": chunks, "first_scored": CHUNK_TOKENS // 2 + 1}


def main() -> None:
    llama_cpp, output, wanted = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    try:
        names = [
            "config.json",
            "generation_config.json",
            "model.safetensors",
            "tokenizer.json",
            "tokenizer_config.json",
        ]
        source, *_ = [Path(huggingface_hub.hf_hub_download(MODEL, name)).parent for name in names]
    except OSError as error:
        print(f"{MODEL} could not be downloaded, so all that needs it will be skipped: {error}")
        return
    output.mkdir(exist_ok=True)
    # A file gets its name only once it is whole.
    with tempfile.TemporaryDirectory(dir=output.parent) as temporary:
        stage = Path(temporary)

        def record(expected: dict[str, Any]) -> None:
            (stage / EXPECTED).write_text(json.dumps(expected), encoding="utf-8")
            (stage / EXPECTED).replace(output / EXPECTED)

        if F16 in wanted:
            convert(llama_cpp, source, stage / F16)
            (stage / F16).replace(output / F16)
        if EXPECTED in wanted:
            record({"prompts": continuations(source)})
        if WIDE in wanted:
            widen(output / F16, stage / "wide.gguf")
            run("llama-quantize", stage / "wide.gguf", stage / WIDE, "Q4_K_M")
            record(
                json.loads((output / EXPECTED).read_text(encoding="utf-8")) | {"perplexity": perplexity(stage / WIDE)}
            )
            (stage / WIDE).replace(output / WIDE)


if __name__ == "__main__":
    main()
