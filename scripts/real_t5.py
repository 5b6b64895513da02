"""Converts and quantises google/flan-t5-small's trained encoder with llama.cpp's own tools.

real_t5.py LLAMA_CPP_SOURCE OUTPUT_FOLDER
"""

import shutil
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import transformers
from real_files import convert, run

MODEL = "google/flan-t5-small"
TOKENIZER_FILES = ["spiece.model", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
# Each is a mix of several types.
RECIPES = ("Q4_K_M", "Q5_K_M", "Q2_K", "IQ4_XS")


def main() -> None:
    llama_cpp, output = map(Path, sys.argv[1:])
    try:
        files = [huggingface_hub.hf_hub_download(MODEL, name) for name in TOKENIZER_FILES]
        encoder = transformers.T5EncoderModel.from_pretrained(MODEL)
    except OSError as error:
        print(f"{MODEL} could not be downloaded, so the tests on trained weights will be skipped: {error}")
        return
    with tempfile.TemporaryDirectory(dir=output.parent) as temporary:
        source, made, f16 = Path(temporary, "source"), Path(temporary, "made"), Path(temporary, "f16.gguf")
        encoder.save_pretrained(source)  # without the decoder, which makes the architecture t5encoder
        for file in files:
            shutil.copy(file, source)
        convert(llama_cpp, source, f16)
        made.mkdir()
        for recipe in RECIPES:
            run("llama-quantize", f16, made / f"flan-t5-small-{recipe}.gguf", recipe)
        shutil.copy(source / "config.json", made)
        made.rename(output)


if __name__ == "__main__":
    main()
