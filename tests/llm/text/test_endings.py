"""End-of-turn tokens that a file types as ordinary ones, against llama.cpp and the original tokenizers."""

import json
import re
import shutil
import subprocess

import gguf
import pytest
import sentencepiece
import tokenizers

from comfy_sear.gguf import GGUFFile
from comfy_sear.host.load.encoders import tokenizer_files
from comfy_sear.llm.text.tokenizer import Tokenizer
from support import converted, write_file
from support.language import miniature

NORMAL, CONTROL, UNUSED = 1, 3, 5
ENDINGS = [
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>"),
    *("<end_of_utterance>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
]
BYTES = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp's programs")


def model_file(folder, model, extra, kind):
    """A small vocabulary of either model, then `extra` with the type `kind`, then a stated end token."""
    if model == "gpt2":
        tokens, types, keys = [*BYTES, "ab"], [NORMAL] * 257, {"merges": ["a b"]}
    else:
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "▁"]
        types = [2, CONTROL, kind, *[6] * 256, *[NORMAL] * 3]
        keys = {"merges": None, "pre": None, "add_space_prefix": False, "scores": [0.0] * (len(tokens + extra) + 1)}
    keys |= {
        "model": model,
        "tokens": [*tokens, *extra, "<stop>"],
        "token_type": [*types, *[kind] * len(extra), NORMAL],
    }
    keys |= {"bos_token_id": 1, "padding_token_id": None, "eos_token_id": len(tokens + extra)}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return miniature(folder, "llama", metadata=metadata, width=64, ffn=64, heads=2, layers=1)[0]


def llama_cpp(path, text):
    """(its ids, the tokens at which it stops)"""
    command = ["llama-tokenize", "--model", path, "--ids", "--no-escape", "--prompt", text]
    done = subprocess.run(command, capture_output=True, check=True, encoding="utf-8", errors="replace")
    return json.loads(done.stdout), set(map(int, re.findall(r"EOG token += (\d+)", done.stderr)))


@needs_llama_cpp
@pytest.mark.parametrize(
    ("model", "extra", "kind"),
    [
        ("gpt2", ENDINGS, NORMAL),
        ("gpt2", ENDINGS, UNUSED),
        ("llama", ENDINGS, NORMAL),
        ("gpt2", ["<|end|>", "<|return|>", "<|call|>"], NORMAL),
    ],
)
def test_ids_and_stop_tokens_are_llama_cpps(tmp_path, model, extra, kind):
    path = model_file(tmp_path, model, ["<|im_start|>", *extra], kind)
    tokenizer, text = Tokenizer(GGUFFile(path)), "ab".join(["<|im_start|>", *extra, "</s>", "<stop>"])
    ids, stops = llama_cpp(path, text)
    assert tokenizer.encode(text) == ids and tokenizer.stop_tokens == stops
    assert {tokenizer.decode([*tokenizer.encode("ab"), stop]) for stop in stops} == {"ab"}


@converted.needs_converter
def test_qwens_html_tag_stays_ordinary():
    tokenizer = Tokenizer(GGUFFile(converted.LLAMA_CPP / "models" / "ggml-vocab-qwen2.gguf"))
    tag = 128247
    assert tokenizer.decode([tag]) == "</s>" and tag not in tokenizer.stop_tokens
    assert tag not in tokenizer.encode("<s>old</s>")


def keys_file(folder, **keys):
    def configure(writer):
        for key, value in keys.items():
            writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

    return GGUFFile(write_file(folder / "vocabulary.gguf", {}, "llama", configure))


def mistyped(folder, model, proto, ending):
    """A SentencePiece model with `ending` as a converter writes a token from added_tokens.json."""
    original = sentencepiece.SentencePieceProcessor(model_proto=proto)
    rows, at = range(len(original)), original.piece_to_id(ending)
    kinds = {2: original.is_unknown, CONTROL: original.is_control, 6: original.is_byte}
    types = [next((kind for kind, test in kinds.items() if test(row) and row != at), NORMAL) for row in rows]
    scores = [-1000.0 if row == at else original.get_score(row) for row in rows]
    return keys_file(folder, model=model, tokens=list(map(original.id_to_piece, rows)), token_type=types, scores=scores)


@pytest.mark.parametrize(
    ("rebuild", "model", "pieces", "ending"),
    [
        (tokenizer_files.gemma, "llama", converted.gemma_pieces, "<end_of_turn>"),
        (tokenizer_files.umt5, "t5", converted.umt5_pieces, "</s>"),
    ],
)
def test_an_encoders_sentencepiece_model_gets_it_back(tmp_path, rebuild, model, pieces, ending):
    protos = rebuild(mistyped(tmp_path, model, pieces(), ending)), pieces()
    ours, original = (sentencepiece.SentencePieceProcessor(model_proto=proto, add_eos=True) for proto in protos)
    assert ours.encode(f"the work{ending}") == original.encode(f"the work{ending}")


@pytest.mark.parametrize(
    ("model", "made", "ending", "read"),
    [
        (
            "gemma4",
            converted.gemma4_tokenizer,
            "<turn|>",
            lambda f: tokenizers.Tokenizer.from_buffer(tokenizer_files.gemma4(f)),
        ),
        (
            "gpt2",
            converted.tekken_tokenizer,
            "</s>",
            lambda file: tokenizer_files.from_tekken(tokenizer_files.tekken(file)),
        ),
    ],
)
def test_an_encoders_bpe_model_gets_it_back(tmp_path, model, made, ending, read):
    described, ids = json.loads(made().to_str()), made().get_vocab()
    tokens, controls = sorted(ids, key=ids.get), {token["content"] for token in described["added_tokens"]} - {ending}
    types = [CONTROL if token in controls else NORMAL for token in tokens]
    merges = [" ".join(merge) for merge in described["model"]["merges"]]
    ours = read(keys_file(tmp_path, model=model, tokens=tokens, token_type=types, merges=merges))
    expected = made().encode(f"the work{ending}").ids
    assert ours.encode(f"the work{ending}").ids == expected and ours.decode(expected) == "the work"
