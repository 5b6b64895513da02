"""Tokenizers rebuilt for the host's text encoders, against the originals."""

import copy
import json
import shutil

import comfy.text_encoders.flux
import gguf
import huggingface_hub
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
import transformers.integrations.mistral
from tokenizers import Regex, pre_tokenizers

from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.host import compat
from comfy_sear.host.load.encoders import tokenizer_files
from comfy_sear.host.load.encoders.tokenizers import built_from_tekken
from support import converted, write_file
from support.converted import TEXTS, needs_converter

VOCABULARIES = converted.LLAMA_CPP / "models"
# From tekken.json in mistral-common.
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def vocabulary_file(folder, class_name, **config):
    model_class = getattr(transformers, class_name)
    model_class.config_class(architectures=[class_name], **config).save_pretrained(folder)
    return GGUFFile(converted.convert(folder, folder / "vocabulary.gguf", vocabulary_only=True))


def assert_same_pieces(ours, original, **ends):
    ours, original = (sentencepiece.SentencePieceProcessor(model_proto=model, **ends) for model in (ours, original))
    for text in TEXTS + converted.CORPUS[:40]:
        ids = original.encode(text)
        assert ours.encode(text) == ids and ours.decode(ids) == original.decode(ids), text


def vectors(name):
    mark = "\n__ggml_vocab_test__\n"
    texts = (VOCABULARIES / f"{name}.inp").read_bytes().decode().removesuffix(mark).split(mark)
    lines = (VOCABULARIES / f"{name}.out").read_text().splitlines()
    assert len(texts) > 40
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]


@needs_converter
def test_unigram_with_byte_fallback(tmp_path):
    (tmp_path / "spiece.model").write_bytes(converted.umt5_pieces())
    file = vocabulary_file(tmp_path, "UMT5EncoderModel", vocab_size=converted.VOCABULARY)
    assert_same_pieces(tokenizer_files.umt5(file), converted.umt5_pieces(), add_eos=True)


@needs_converter
def test_flan_t5s_real_unigram_model(tmp_path):
    try:
        shutil.copy(huggingface_hub.hf_hub_download("google/flan-t5-small", "spiece.model"), tmp_path)
    except OSError:
        pytest.skip("needs huggingface.co")
    file = vocabulary_file(tmp_path, "T5EncoderModel", vocab_size=32128)
    assert_same_pieces(tokenizer_files.umt5(file), (tmp_path / "spiece.model").read_bytes(), add_eos=True)


@needs_converter
@pytest.mark.parametrize("lists_added", [True, False])
def test_gemma_gets_back_the_pieces_that_the_converter_retyped(tmp_path, lists_added):
    converted.write_gemma_tokenizer(tmp_path, lists_added)
    file = vocabulary_file(tmp_path, "Gemma2ForCausalLM", vocab_size=converted.VOCABULARY + 8)
    assert file.metadata["tokenizer.ggml.token_type"].read()[105] != gguf.TokenType.USER_DEFINED
    assert_same_pieces(tokenizer_files.gemma(file), converted.gemma_pieces(), add_bos=True)


@needs_converter
def test_gemma4s_real_vocabulary():
    made = tokenizers.Tokenizer.from_str(
        tokenizer_files.gemma4(GGUFFile(VOCABULARIES / "ggml-vocab-gemma-4.gguf")).decode()
    )
    for text, ids in vectors("ggml-vocab-gemma-4.gguf"):
        assert made.encode(text).ids == ids and made.decode(ids) == text
    chat = made.encode("<|turn>user\n<|image|><turn|>\n<|channel>").ids
    assert chat == [105, 2364, 107, 258880, 106, 107, 100]


def test_tekken(tmp_path):
    original = tokenizers.Tokenizer.from_str(converted.tekken_tokenizer().to_str())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    original.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(TEKKEN_WORDS), "isolated"), to_bytes])
    data = tokenizer_files.tekken(
        GGUFFile(write_file(tmp_path / "tekken.gguf", {}, "llama", converted.tekken_vocabulary))
    )
    (tmp_path / "tekken.json").write_bytes(data)
    ours, theirs = (
        tokenizer_files.from_tekken(data),
        transformers.integrations.mistral.MistralConverter(tmp_path / "tekken.json"),
    )
    for made in (ours, theirs.converted()):
        for text in TEXTS + converted.CORPUS[:40]:
            ids = made.encode(text).ids
            assert ids == original.encode(text).ids and made.decode(ids, skip_special_tokens=False) == text
    assert json.loads(data)["config"]["default_vocab_size"] == converted.VOCABULARY


def keys_file(folder, keys):
    def configure(writer):
        for key, value in keys.items():
            if value is not None:
                writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

    return GGUFFile(write_file(folder / "vocabulary.gguf", {}, "llama", configure))


def test_pieces_of_every_length_that_changes_their_framing(tmp_path):
    tokens = ["<unk>", "<eos>", "<bos>", *("a" * length for length in range(1, 300))]
    keys = {"model": "llama", "tokens": tokens, "token_type": [3] * 3 + [1] * 299}
    file = keys_file(tmp_path, keys | {"scores": [-float(at) for at in range(len(tokens))]})
    made = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_files.gemma(file))
    assert [(made.id_to_piece(at), -made.get_score(at)) for at in range(3, len(made))] == [
        (token, at) for at, token in enumerate(tokens) if at >= 3
    ]


def test_gemma4s_json_escapes_its_tokens_and_leaves_out_unused_ones(tmp_path):
    tokens = ["<unk>", '"', "[PAD2]", "\\", "\n\0", "%s", "🦊", '"\\']
    keys = {"model": "gemma4", "tokens": tokens, "token_type": [3, 1, 5, 1, 1, 4, 1, 1], "merges": ['" \\']}
    made = tokenizers.Tokenizer.from_str(tokenizer_files.gemma4(keys_file(tmp_path, keys)).decode())
    assert made.get_vocab() == {token: at for at, token in enumerate(tokens) if at != 2}
    assert made.encode('"\\%s').ids == [7, 5]


def test_mistrals_tokenizer_is_built_once(tmp_path, monkeypatch):
    data = tokenizer_files.tekken(
        GGUFFile(write_file(tmp_path / "tekken.gguf", {}, "llama", converted.tekken_vocabulary))
    )
    read, built, parsed = tokenizer_files.from_tekken, [], []
    original = comfy.text_encoders.flux.load_mistral_tokenizer
    monkeypatch.setattr(tokenizer_files, "from_tekken", lambda data: built.append(read(data)) or built[-1])
    monkeypatch.setattr(
        comfy.text_encoders.flux, "load_mistral_tokenizer", lambda data: parsed.append(len(data)) or original(data)
    )
    with compat.mistral_mended(built_from_tekken):
        made = comfy.text_encoders.flux.Mistral3Tokenizer(tokenizer_data={"tekken_model": torch.tensor([*data]).byte()})
    assert len(built) + parsed.count(len(data)) == 1
    for ours in built:  # none, if the host can read it
        assert made.tokenizer.backend_tokenizer is ours and copy.deepcopy(ours) is not ours
    assert made.tokenizer("the work")["input_ids"] == converted.tekken_tokenizer().encode("the work").ids


@pytest.mark.parametrize(
    ("rebuild", "changes", "message"),
    [
        (tokenizer_files.umt5, {}, "lacks the tokenizer of UMT5"),
        (tokenizer_files.gemma, {"model": None}, "lacks the tokenizer of Gemma"),
        (tokenizer_files.gemma, {"scores": [0.0] * 3}, "its tokens have no scores"),
        (tokenizer_files.gemma, {"scores": [0.0]}, "needs a list of 3 numbers"),
        (tokenizer_files.gemma, {"tokens": ["a"] * 3}, "a token appears twice"),
        (tokenizer_files.tekken, {"model": "gpt2", "pre": "llama-bpe"}, "another model's tokenizer"),
        (tokenizer_files.tekken, {"model": "gpt2", "token_type": [1, 3, 1]}, "a control token stands among"),
        (tokenizer_files.tekken, {"model": "gpt2", "tokens": ["<s>", "a", "狐"]}, "not made of bytes"),
        (tokenizer_files.gemma4, {"model": "gemma4"}, "lacks the key 'tokenizer.ggml.merges'"),
    ],
)
def test_a_vocabulary_that_cannot_give_the_tokenizer_is_refused(tmp_path, rebuild, changes, message):
    keys = {"model": "llama", "tokens": ["<unk>", "a", "b"], "token_type": [3, 1, 1], "scores": [0.0, -1.0, -2.0]}
    with pytest.raises(ModelFileError, match=message):
        rebuild(keys_file(tmp_path, keys | changes))
