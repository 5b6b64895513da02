import itertools
import json
import unicodedata
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.headless.locate import require_comfyui
from comfy_sear.host.api import events
from comfy_sear.llm.text.schema import Schemas
from comfy_sear.llm.text.tokenizer import Tokenizer
from support import ROOT, write_file
from support.converted import gemma_pieces, miniature, needs_converter

VOCABULARIES = ROOT / ".dev" / "llama.cpp" / "models"
BUNDLED = require_comfyui() / "comfy" / "text_encoders"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
TEXTS = [
    "",
    "Hello, world! I'LL say it's 1234567.89 , isn't it ?",
    "一只狐狸在雪地里。キツネと雪、눈 속의 여우",
    "🦊 👩‍👩‍👧 🇯🇵❤️",
    *(f"{' ' * count}a{' ' * count}b{' ' * count}" for count in (1, 2, 3, 17, 40)),
    "tabs\t\tand\r\n\r\n  lines \n\n\n    x = 1\xa0\u3000",
    "cafe\u0301 café Vie\u0323\u0302t नमस्ते สวัสดี مَرْحَبًا ½ ٣٤",
]
CHAT = "<|im_start|>user\n Hi <|im_end|>\n<|im_start|>assistant\n<think>\n\n</think> a<|endoftext|><|im_"
SMALL = {
    "model": "gpt2",
    "pre": "qwen2",
    "tokens": ["a", "b", "ab", "ba", "<s>", "<|im_end|>", "<think>", "[PAD7]", "</s>", "<end>"],
    "token_type": [NORMAL] * 4 + [CONTROL, CONTROL, USER_DEFINED, UNUSED, NORMAL, CONTROL],
    "merges": ["a b"],
    "bos_token_id": 4,
}
PIECES = {
    "model": "llama",
    "tokens": ["<unk>", "<s>", "</s>", "[INST]", "▁", "a", "▁a", "<0x21>"],
    "token_type": [UNKNOWN, CONTROL, CONTROL, CONTROL, NORMAL, NORMAL, NORMAL, BYTE],
    "scores": [0.0] * 8,
}


@pytest.fixture
def build(tmp_path):
    """The tokenizer of a file with these keys. None leaves one out."""

    def build(keys, tensors=()):
        def configure(writer):
            for key, value in keys.items():
                if value is not None:
                    writer.add_key_value(f"tokenizer.ggml.{key}", value, gguf.GGUFValueType.get_type(value))

        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return Tokenizer(GGUFFile(write_file(path, dict(tensors), "llama", configure)))

    return build


def converted(original, pre):
    """The keys that a converter writes for a byte-level tokenizer of the `tokenizers` library."""
    described = json.loads(original.to_str())
    added = {token["id"]: token for token in described["added_tokens"]}
    tokens = {index: token for token, index in described["model"]["vocab"].items()}
    tokens |= {index: token["content"] for index, token in added.items()}
    types = dict.fromkeys(tokens, NORMAL) | {i: CONTROL if t["special"] else USER_DEFINED for i, t in added.items()}
    rows = range(max(tokens) + 9)
    return {
        "model": "gpt2",
        "pre": pre,
        "tokens": [tokens.get(index, f"[PAD{index}]") for index in rows],
        "token_type": [types.get(index, UNUSED) for index in rows],
        "merges": [" ".join(merge) for merge in described["model"]["merges"]],
    }


def assert_equal_to(original, tokenizer, texts):
    for text in texts:
        ids = original.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text) == ids, text
        for skip in (True, False):
            assert tokenizer.decode(ids, skip) == original.decode(ids, skip)
        assert tokenizer.decode(ids[:-1]) == original.decode(ids[:-1])


def real_file(name):
    path = VOCABULARIES / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip("`scripts/dev.py test` fetches llama.cpp's vocabularies")
    return GGUFFile(path)


@pytest.mark.parametrize(
    ("folder", "kind", "pre", "stops"),
    [
        ("qwen25_tokenizer", "Qwen2Tokenizer", "qwen2", {151643, 151645}),
        ("qwen35_tokenizer", "Qwen3_5Tokenizer", "qwen35", {248044, 248046}),
    ],
)
def test_qwen_equals_the_original(build, folder, kind, pre, stops):
    if not hasattr(transformers, "Qwen3_5Tokenizer"):
        pytest.skip("needs a transformers that knows Qwen3.5")
    vocab, merges = tokenizers.models.BPE.read_file(*(str(BUNDLED / folder / n) for n in ("vocab.json", "merges.txt")))
    config = json.loads((BUNDLED / folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    added = config["added_tokens_decoder"]
    vocab |= {token["content"]: int(index) for index, token in added.items()}
    original = getattr(transformers, kind)(vocab=vocab, merges=merges).backend_tokenizer
    original.add_tokens([tokenizers.AddedToken(**token) for token in added.values()])
    tokenizer = build(converted(original, pre))
    assert_equal_to(original, tokenizer, [*TEXTS, CHAT])
    assert "<think>" in tokenizer.decode(tokenizer.encode(CHAT))
    assert stops <= tokenizer.stop_tokens


def test_smollm2_equals_the_original(build):
    try:
        path = huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    except OSError:
        pytest.skip("huggingface.co cannot be reached")
    original = tokenizers.Tokenizer.from_file(path)
    assert_equal_to(original, build(converted(original, "smollm")), [*TEXTS, CHAT])


def test_sentencepiece_equals_the_original(build):
    """Pile-T5 has Llama 2's tokenizer."""
    original = sentencepiece.SentencePieceProcessor(str(BUNDLED / "t5_pile_tokenizer" / "tokenizer.model"))
    rows = range(32000)
    keys = {
        "model": "llama",
        "tokens": [original.id_to_piece(index) for index in rows],
        "scores": [original.get_score(index) for index in rows],
        "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * 256 + [NORMAL] * (len(rows) - 259),
    }
    tokenizer = build(keys)
    for text in [*TEXTS, Path(__file__).read_text(encoding="utf-8").replace("<", "").replace("▁", "")]:
        assert tokenizer.encode(text) == [1, *original.encode(text)], text
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "bos"),
    [("gpt-2", []), ("llama-bpe", [128000]), ("llama-spm", [1]), ("qwen35", []), ("starcoder", []), ("gemma-4", [2])],
)
def test_llama_cpp_vectors(name, bos):
    file = real_file(name)
    tokenizer = Tokenizer(file)
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file.path}.inp").read_bytes().decode().removesuffix(end).split(end)
    lines = Path(f"{file.path}.out").read_text().splitlines()
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        # Qwen's own tokenizer composes accents first, and llama.cpp does not.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenizer.encode(text) == [*bos, *map(int, line.split())], text


@needs_converter
def test_gemma_3s_converted_pieces_equal_the_original(tmp_path):
    original = sentencepiece.SentencePieceProcessor(model_proto=gemma_pieces())
    tokenizer = Tokenizer(GGUFFile(miniature(tmp_path, "gemma3-4b").path))
    for text in (*TEXTS, "<start_of_turn>user\n<table> Hi <end_of_turn>\n\n"):
        assert tokenizer.encode(text, first=False) == original.encode(text), text
    assert all(tokenizer.decode(tokenizer.encode(text)) == text for text in TEXTS) and 106 in tokenizer.stop_tokens


@pytest.mark.parametrize("name", ["llama-spm", "gemma-4", "qwen35"])
def test_a_schema_allows_its_own_json_and_no_control_token(name):
    file, text = real_file(name), '{"a": "狐 b 🦊", "n": [1, 2]}'
    tokenizer, count = Tokenizer(file), file.metadata["tokenizer.ggml.tokens"].count
    guide = Schemas(tokenizer, count + 40).guide('{"type": "object"}')
    ids = tokenizer.encode(f"\n{text}")  # without the line break, SentencePiece would begin with a space
    for token in itertools.dropwhile(lambda token: "{" not in tokenizer.decode([token]), ids):
        allowed = np.unpackbits(guide.allowed().numpy().view(np.uint8), bitorder="little")
        assert allowed[token] and not guide.finished
        assert not allowed[[*tokenizer.stop_tokens, *range(count, count + 40)]].any()
        guide.take(token)
    assert guide.finished


def test_tekken_splits_at_capitals_and_keeps_slashes_after_a_newline(build):
    words = ["camel", "Case", "ĠHTTPServer", "'s", "Ġ", "1", "2", ";Ċ//", "x"]
    keys = {"pre": "tekken", "tokens": [*words, "a", "b", "ab"], "token_type": [NORMAL] * 12, "add_bos_token": False}
    assert build(SMALL | keys).encode("camelCase HTTPServer's 12;\n//x") == list(range(9))


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({}, [1, 0]),
        ({"pre": "deepseek-r1-qwen", "add_bos_token": True}, [4, 1, 0]),
        ({"pre": "llama-bpe"}, [4, 3]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [3]),
    ],
)
def test_bos_and_whole_words_follow_the_file(build, keys, ids):
    assert build(SMALL | keys).encode("ba") == ids


def test_bos_is_not_doubled(build):
    assert build(SMALL | {"add_bos_token": True}).encode("<s>ab<s>") == [4, 2, 4]


def test_sentencepiece_puts_one_space_after_a_control_token(build):
    tokenizer = build(PIECES)
    assert tokenizer.encode("<s>a!") == [1, 6, 7]
    assert tokenizer.encode("[INST] a??</s>") == [1, 3, 6, 0, 2]
    assert tokenizer.stop_tokens == {2}
    bare = build(PIECES | {"add_space_prefix": False})
    assert (bare.encode("a a"), bare.decode([6, 6])) == ([1, 5, 6], " a a")


def test_stop_tokens_are_the_stated_ones_and_known_control_tokens(build):
    assert build(SMALL).stop_tokens == {5}
    assert build(SMALL | {"eos_token_id": 9, "eot_token_id": 4, "eom_token_id": 3}).stop_tokens == {3, 4, 5, 9}


def test_decoding_drops_padding_and_keeps_thinking(build):
    tokenizer, ids = build(SMALL), [4, 6, 0, 7, 1, 5, 10, 99999, -1]
    assert tokenizer.decode(ids) == "<think>ab"
    assert tokenizer.decode(ids, skip_special_tokens=False) == "<s><think>ab<|im_end|>"
    assert 7 not in tokenizer.encode("[PAD7]")


@pytest.mark.parametrize("interval", [0, 99])
@pytest.mark.parametrize("cut", [None, -1], ids=["whole", "cut inside a character"])
def test_streamed_pieces_join_to_the_text(build, monkeypatch, interval, cut):
    pieces = [*PIECES["tokens"][:-1], *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [*PIECES["token_type"][:-1], *[BYTE] * 256]
    tokenizer = build({**PIECES, "tokens": pieces, "token_type": types, "scores": [0.0] * len(pieces)})
    ids, sent = tokenizer.encode("a a[INST] a  🦊雪 a 🦊")[:cut], []
    monkeypatch.setattr(events, "send", lambda event, **fields: sent.append(fields))
    monkeypatch.setattr(events, "TEXT_INTERVAL", interval)
    stream = events.TextStream(tokenizer.decode)
    for token in ids:
        stream.add(token)
    stream.close()
    assert "".join(piece["text"] for piece in sent) == tokenizer.decode(ids) and "a  🦊雪 a" in tokenizer.decode(ids)
    assert [piece["first"] for piece in sent] == [True, *[False] * (len(sent) - 1)]
    assert len(sent) == 2 if interval else len(sent) > 8


LONG_TEXTS = {
    "prose": (ROOT / "LICENSE").read_text(encoding="utf-8"),
    "mixed": "".join([*TEXTS, CHAT, "\ud83e"]) * 50,
    "spaces": " " * 50_000,
    "one word": "ab" * 25_000,
    "accents": "e\u0323\u0302" * 15_000,
}


@pytest.mark.parametrize("name", ["qwen2", "llama-spm"])
def test_counting_in_windows_never_overcounts_and_misses_little(name):
    tokenizer = Tokenizer(real_file(name))
    for kind, text in LONG_TEXTS.items():
        count = len(tokenizer.encode(text * 3))
        assert not tokenizer.far_exceeds(text * 3, count), kind
        assert tokenizer.far_exceeds(text * 3, count * 3 // 4), kind


@pytest.mark.parametrize("lead", range(3))
def test_a_window_that_ends_within_a_token_or_a_group_of_digits_adds_nothing(build, lead):
    long = "<" + "a" * 999
    tokens = {"tokens": [*"123ab<", "ab", "123", long], "token_type": [NORMAL] * 8 + [CONTROL]}
    tokenizer = build(SMALL | tokens | {"pre": "llama-bpe", "add_bos_token": False})
    for unit, count in (("123", 50_000), (long, 300)):
        text = "b" * lead + unit * count
        assert len(tokenizer.encode(text)) == lead + count and not tokenizer.far_exceeds(text, lead + count)


def test_half_an_emoji_is_a_replacement_character(build):
    tokenizer = build(PIECES)
    assert tokenizer.encode("a\ud83e") == tokenizer.encode("a\ufffd") == [1, 6, 0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "lacks the key 'tokenizer.ggml.model'"),
        (SMALL | {"model": "bert"}, "'bert' tokenizer"),
        (SMALL | {"pre": "novel"}, "pre-tokenizer 'novel'"),
        (SMALL | {"pre": None}, "newer conversion"),
        (SMALL | {"pre": "default"}, "newer conversion"),
        (SMALL | {"tokens": [1, 2]}, "strings in 'tokenizer.ggml.tokens'"),
        (SMALL | {"tokens": ["a"] * 10}, "appears twice"),
        (SMALL | {"tokens": [*(token.encode() for token in SMALL["tokens"][:9]), b"\xff"]}, "not UTF-8"),
        (SMALL | {"token_type": [NORMAL]}, "10 whole numbers"),
        (SMALL | {"token_type": [UNUSED] * 10}, "no tokens"),
        (SMALL | {"merges": None}, "lacks the key 'tokenizer.ggml.merges'"),
        *((SMALL | {"merges": [merge]}, f"merge '{merge}'") for merge in ["a a", "a c", "ab"]),
        (SMALL | {"eos_token_id": 10}, "eos_token_id"),
        (SMALL | {"add_bos_token": True, "bos_token_id": None}, "bos_token_id"),
        (SMALL | {"add_bos_token": "yes"}, "add_bos_token"),
        (PIECES | {"scores": [0.0]}, "8 numbers"),
        (PIECES | {"token_type": [UNUSED] + [NORMAL] * 7}, "unknown text"),
        (PIECES | {"tokens": [*"abcdef", "g" * 513, "h"]}, "longer than"),
    ],
)
def test_a_faulty_or_unknown_tokenizer_is_refused(build, keys, message):
    with pytest.raises(ModelFileError, match=message):
        build(keys)


def test_every_token_needs_a_row_in_the_embedding(build):
    assert build(SMALL, {"token_embd.weight": np.ones((10, 2), np.float32)}).encode("<end>") == [9]
    with pytest.raises(ModelFileError, match="more tokens than"):
        build(SMALL, {"token_embd.weight": np.ones((9, 2), np.float32)})
