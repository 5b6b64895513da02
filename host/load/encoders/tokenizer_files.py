"""A file's vocabulary in the formats in which ComfyUI's text encoders take their tokenizers."""

import binascii
import codecs
import functools
import json
import struct
from collections.abc import Callable, Iterator
from typing import Any

import tokenizers

from ....gguf import GGUFFile, ModelFileError
from ....llm.text.tokenizer import SPACE, TEKKEN, byte_level, check_tokens, faulty
from ....llm.text.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary

_UNIGRAM, _BPE = 1, 2
_GEMMA_ROLES = {"<pad>": CONTROL, "<eos>": CONTROL, "<bos>": CONTROL, "<unk>": UNKNOWN}
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
# GPT-2's alphabet, as a codec's tables: each byte that does not print takes the next code past 255.
_LETTERS = "".join(chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256))
_BYTES: Any = dict(enumerate([*range(256), *_UNPRINTABLE]))
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_SCORE_AND_TYPE = struct.Struct("<BfBB")

_Piece = tuple[str, float, int]


def _vocabulary(file: GGUFFile, model: str, owner: str) -> Vocabulary:
    if file.metadata.get("tokenizer.ggml.model") != model:
        remedy = "use a conversion made with llama.cpp, or the safetensors version"
        raise ModelFileError(file.path, f"lacks the tokenizer of {owner}", remedy)
    vocabulary = Vocabulary(file)
    check_tokens(vocabulary)
    return vocabulary


def _pieces(vocabulary: Vocabulary) -> Iterator[_Piece]:
    scores = vocabulary.keys.array("scores", float, len(vocabulary.tokens))
    if len({score for score, kind in zip(scores, vocabulary.types, strict=True) if kind == NORMAL}) < 2:
        raise faulty(vocabulary.keys, "its tokens have no scores")
    return zip(vocabulary.tokens, scores, vocabulary.types, strict=True)


def umt5(file: GGUFFile) -> bytes:
    """A SentencePiece unigram model. The converter calls user-defined pieces normal, but only they score 0."""
    vocabulary = _vocabulary(file, "t5", "UMT5")
    keys = vocabulary.keys
    pieces = [
        (token, score, USER_DEFINED if kind == NORMAL and score == 0 else kind)
        for token, score, kind in _pieces(vocabulary)
    ]
    rules = keys.array("precompiled_charsmap", int) if "precompiled_charsmap" in keys else []
    normaliser = _message(
        (2, bytes(byte & 255 for byte in rules)),
        (3, keys.flag("add_space_prefix", True)),
        (4, keys.flag("remove_extra_whitespaces", True)),
    )
    return _sentencepiece(pieces, _UNIGRAM, ("<s>", vocabulary.text_of("eos") or "</s>"), normaliser)


def gemma(file: GGUFFile) -> bytes:
    """A SentencePiece BPE model, as it was before the converter retyped its pieces.

    In the original, turn markers, HTML tags and runs of white space are user-defined, so that a text can hold them.
    A file has them as control tokens, with plain spaces, or as normal ones that score 0 as only the first merge does.
    """
    vocabulary = _vocabulary(file, "llama", "Gemma")
    first_merge = 1 + max((at for at, kind in enumerate(vocabulary.types) if kind == BYTE), default=-1)
    pieces = []
    for at, (token, score, kind) in enumerate(_pieces(vocabulary)):
        if kind in (CONTROL, USER_DEFINED) or (kind == NORMAL and score == 0 and at != first_merge):
            token, score, kind = token.replace(" ", SPACE), 0.0, USER_DEFINED
        pieces.append((token, score, _GEMMA_ROLES.get(token, kind)))
    return _sentencepiece(pieces, _BPE, ("<bos>", "<eos>"), _message((3, False), (4, False)))


def _sentencepiece(pieces: list[_Piece], algorithm: int, ends: tuple[str, str], normaliser: bytes) -> bytes:
    """The numbers are the fields of sentencepiece_model.proto. ComfyUI does not install protobuf, so this writes it."""
    fallback = any(kind == BYTE for _, _, kind in pieces)
    trainer = _message((3, algorithm), (35, fallback), (46, ends[0].encode()), (47, ends[1].encode()))
    model = bytearray()
    for token, score, kind in pieces:
        text = token.encode(errors="replace")
        model += _piece_start(len(text)) + text + _SCORE_AND_TYPE.pack(0x15, score, 0x18, kind & 127)
    return bytes(model) + _message((2, trainer), (3, normaliser))


@functools.lru_cache
def _piece_start(length: int) -> bytes:
    """What comes before a piece's text of this length."""
    start = b"\x0a" + _varint(length)
    return b"\x0a" + _varint(len(start) + length + _SCORE_AND_TYPE.size) + start


def _message(*fields: tuple[int, int | bytes]) -> bytes:
    return b"".join(
        _varint(8 * number) + _varint(value)
        if isinstance(value, int)
        else _varint(8 * number + 2) + _varint(len(value)) + value
        for number, value in fields
    )


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def tekken(file: GGUFFile) -> bytes:
    """Mistral's tekken.json. Its control tokens come first, and the others are ranked from 0."""
    vocabulary = _vocabulary(file, "gpt2", "Mistral")
    keys, tokens, types = vocabulary.keys, vocabulary.tokens, vocabulary.types
    if keys.text("pre", "tekken") != "tekken":
        cause = "has a width that ComfyUI takes for Mistral's, but another model's tokenizer"
        raise ModelFileError(file.path, cause, "generate text with it through the Sear Load Language Model node")
    first = types.index(NORMAL) if NORMAL in types else 0
    ordinary = [token for token, kind in zip(tokens[first:], types[first:], strict=True) if kind != UNUSED]
    if types[first : first + len(ordinary)].count(NORMAL) != len(ordinary):
        raise faulty(keys, "a control token stands among the ordinary ones")
    try:
        plain = [codecs.charmap_encode(token, "strict", _BYTES)[0] for token in ordinary]
    except UnicodeEncodeError:
        raise faulty(keys, "a token is not made of bytes") from None
    config = {
        "pattern": TEKKEN,
        "num_vocab_tokens": len(ordinary),
        "default_vocab_size": first + len(ordinary),
        "default_num_special_tokens": first,
    }
    controls = [{"rank": at, "token_str": tokens[at], "is_control": True} for at in range(first)]
    ranks = b",".join(
        b'{"rank":%d,"token_bytes":"%s"}' % (rank, binascii.b2a_base64(token, newline=False))
        for rank, token in enumerate(plain)
    )
    return b'{"config":%s,"vocab":[%s],"special_tokens":%s}' % (_json(config), ranks, _json(controls))


def _json(value: object) -> bytes:
    return _ENCODER.encode(value).encode(errors="backslashreplace")  # which escapes a surrogate as JSON does


def from_tekken(data: bytes) -> tokenizers.Tokenizer:
    """The tokenizer of a tekken.json, which joins the neighbours that make the lowest-ranked token."""
    described = json.loads(data)
    special = {entry["token_str"]: entry["rank"] for entry in described["special_tokens"]}
    first, size = len(special), described["config"]["default_vocab_size"]
    ids = {
        codecs.charmap_decode(binascii.a2b_base64(entry["token_bytes"]), "strict", _LETTERS)[0]: first + entry["rank"]
        for entry in described.pop("vocab")
        if first + entry["rank"] < size
    }
    known = set(ids)
    merges = [
        (left, right)
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, min(len(token), 512))
        if (right := token[cut:]) in known and (left := token[:cut]) in known
    ]
    built = byte_level(special | ids, merges, (TEKKEN,), ignore_merges=True)
    built.add_special_tokens(list(special))
    return built


def gemma4(file: GGUFFile) -> bytes:
    """A tokenizer.json. The converter calls some of its special tokens user-defined, so that llama.cpp shows them."""
    vocabulary = _vocabulary(file, "gemma4", "Gemma 4")
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    # Given a dict, the encoder would list its items, and so many new tuples set off full garbage collections.
    tokens, types = vocabulary.tokens, vocabulary.types
    ids = ",".join(f"{_ENCODER.encode(token)}:{at}" for at, token in enumerate(tokens) if types[at] != UNUSED).encode()
    merges = _json(vocabulary.keys.array("merges", str))
    model = b'{"type":"BPE","unk_token":"<unk>","fuse_unk":true,"byte_fallback":true,"vocab":{%s},"merges":%s}'
    steps = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}, {"type": "ByteFallback"}]
    described = {
        "version": "1.0",
        "added_tokens": [
            {"id": at, "content": text, "special": True, **plain} for text, at in vocabulary.added.items()
        ],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": SPACE},
        "decoder": {"type": "Sequence", "decoders": [*steps, {"type": "Fuse"}]},
    }
    return b'%s,"model":%s}' % (_json(described).removesuffix(b"}"), model % (ids, merges))


# By the kind of model: the key under which the host looks for its tokenizer, and what makes that.
FORMATS: dict[str, tuple[str, Callable[[GGUFFile], bytes]]] = {
    "umt5": ("spiece_model", umt5),
    "gemma2": ("spiece_model", gemma),
    "gemma3": ("spiece_model", gemma),
    "gemma4": ("tokenizer_json", gemma4),
    "mistral": ("tekken_model", tekken),
}
