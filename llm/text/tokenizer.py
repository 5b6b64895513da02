"""The tokenizer that a file describes, rebuilt with the `tokenizers` library."""

from collections.abc import Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from ...gguf import GGUFFile, ModelFileError
from ...gguf.errors import OTHER_CONVERSION
from ...gguf.metadata import Keys
from ...gguf.models.layers import EMBEDDING
from .vocabulary import NORMAL, UNUSED, USER_DEFINED, Vocabulary

_UNSUPPORTED = "update Sear, or use another model"
SPACE = "▁"  # SentencePiece's
_WINDOW = 1 << 14  # characters; tokenising takes about 160 bytes for each


@dataclass(frozen=True)
class _Splitting:
    """What a name in tokenizer.ggml.pre stands for. The patterns cut the text into words, one after the other."""

    patterns: tuple[str, ...]
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is taken whole
    bos: bool = False  # unless the file says otherwise


_SUFFIXES = r"'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _SUFFIXES + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


def _words(letters: str, number: str) -> tuple[str]:
    return (rf"(?i:{_SUFFIXES})|{_LEAD}[{letters}]+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}",)


_QWEN2 = _Splitting(_words(r"\p{L}", r"\p{N}"), nfc=True)
_LLAMA3 = _Splitting(_words(r"\p{L}", r"\p{N}{1,3}"), ignore_merges=True, bos=True)
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "qwen35": _Splitting(_words(r"\p{L}\p{M}", r"\p{N}"), nfc=True),
    "tekken": _Splitting((TEKKEN,), ignore_merges=True, bos=True),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["smaug-bpe", "dbrx"], _Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(["smollm", "starcoder", "refact"], _Splitting((r"\p{N}", _GPT2))),
}


class Tokenizer:
    def __init__(self, file: GGUFFile) -> None:
        model = Keys(file, "tokenizer.ggml.").text("model")
        if model not in ("gpt2", "llama", "gemma4"):
            raise ModelFileError(file.path, f"has a '{model}' tokenizer, which Sear does not support", _UNSUPPORTED)
        vocabulary = Vocabulary(file)
        keys = vocabulary.keys
        self.stop_tokens = vocabulary.endings()
        self._size, self._longest = len(vocabulary.tokens), max(map(len, vocabulary.tokens), default=0)
        self._space_prefix = model == "llama" and keys.flag("add_space_prefix", True)
        if model != "gpt2":
            self._inner, bos = _sentencepiece(vocabulary, self._space_prefix), True
        else:
            splitting = _splitting(keys)
            self._inner, bos = _from_merges(vocabulary, splitting), splitting.bos

        self._bos = None
        if keys.flag("add_bos_token", bos):
            self._bos = vocabulary.id_of("bos")
            if self._bos is None:
                raise keys.wrong("bos_token_id", "a token")
        self._inner.add_tokens([AddedToken(token, normalized=False) for token in vocabulary.added])
        controls = (index for index in vocabulary.added.values() if vocabulary.types[index] != USER_DEFINED)
        self._special = self.stop_tokens.union(controls)

    def is_whole(self, text: str) -> bool:
        """Whether it is one token."""
        return len(self.encode(text, first=False)) == 1

    def described(self) -> str:
        """As a tokenizer.json, in which the tokens that `decode` leaves out are special."""
        twin = tokenizers.Tokenizer.from_str(self._inner.to_str())
        twin.add_special_tokens([token for token in map(twin.id_to_token, sorted(self._special)) if token])
        return str(twin.to_str())

    def encode(self, text: str, first: bool = True) -> list[int]:
        """Control tokens in the text count as such. A prompt's `first` part gets one BOS if the file asks for it."""
        text = _well_formed(text)
        if self._space_prefix and text.startswith(" "):
            text = " " + text  # SentencePiece adds its space even then, and Metaspace does not
        ids: list[int] = self._inner.encode(text, add_special_tokens=False).ids
        return ids if self._bos is None or not first or ids[:1] == [self._bos] else [self._bos, *ids]

    def far_exceeds(self, text: str, most: int) -> bool:
        """True only if the text has more than `most` tokens. It reads a window at a time, and no more than it must.

        A cut can change the tokens near it, so those are not counted, and a text just over the limit passes.
        """
        margin = 2 * self._longest
        window, start, count = _WINDOW + 16 * margin, 0, 0
        while count <= most and start + window < len(text):
            part = self._inner.encode(_well_formed(text[start : start + window]), add_special_tokens=False)
            spans, words = part.offsets, part.word_ids
            count += sum(margin <= first < window - margin for first, _ in spans)
            # Digits are grouped from the start of a number, so a cut within a group would change all that follow.
            last_word = spans[words.index(words[-1])][0] if spans else 0
            start += last_word if last_word >= window - margin else window
        return count > most

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Ids without a token, such as those that pad the embedding, give nothing."""
        skipped = self._special if skip_special_tokens else ()
        kept = [index for index in ids if 0 <= index < self._size and index not in skipped]
        return self._inner.decode(kept, skip_special_tokens=False)


def _well_formed(text: str) -> str:
    """JSON can carry half an emoji."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def faulty(keys: Keys, detail: str) -> ModelFileError:
    return ModelFileError(keys.file.path, f"has a faulty tokenizer ({detail})", OTHER_CONVERSION)


def _splitting(keys: Keys) -> _Splitting:
    name = keys.text("pre", "default")
    if name == "default":
        cause = "does not say how its tokenizer splits text (tokenizer.ggml.pre)"
        raise ModelFileError(keys.file.path, cause, "get a newer conversion of the model")
    if name not in _SPLITTINGS:
        raise ModelFileError(keys.file.path, f"has the pre-tokenizer '{name}', which Sear does not know", _UNSUPPORTED)
    return _SPLITTINGS[name]


def check_tokens(vocabulary: Vocabulary) -> None:
    keys, types = vocabulary.keys, vocabulary.types
    used = [token for token, kind in zip(vocabulary.tokens, types, strict=True) if kind != UNUSED]
    if NORMAL not in types or len(set(used)) != len(used):
        raise faulty(keys, "a token appears twice" if NORMAL in types else "it has no tokens for text")
    try:
        "".join(used).encode()
    except UnicodeEncodeError:
        raise faulty(keys, "a token is not UTF-8") from None
    embedding = keys.file.tensors.get(EMBEDDING)
    last = next(index for index in reversed(range(len(types))) if types[index] != UNUSED)
    if embedding is not None and embedding.shape[:1] <= (last,):
        raise faulty(keys, "it has more tokens than the embedding has rows")


def _token_ids(vocabulary: Vocabulary) -> dict[str, int]:
    check_tokens(vocabulary)
    return {token: index for index, token in enumerate(vocabulary.tokens) if vocabulary.types[index] != UNUSED}


def _listed_merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in vocabulary.keys.array("merges", str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise faulty(vocabulary.keys, f"the merge {merge[:80]!r} needs a token that it lacks")
        merges.append((left, right))
    return merges


def _from_merges(vocabulary: Vocabulary, splitting: _Splitting) -> tokenizers.Tokenizer:
    ids = _token_ids(vocabulary)
    built = byte_level(ids, _listed_merges(vocabulary, ids), splitting.patterns, splitting.ignore_merges)
    if splitting.nfc:
        built.normalizer = normalizers.NFC()
    return built


def byte_level(
    ids: dict[str, int], merges: list[tuple[str, str]], patterns: Sequence[str], ignore_merges: bool
) -> tokenizers.Tokenizer:
    built = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=ignore_merges))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    built.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    built.decoder = decoders.ByteLevel()
    return built


def _sentencepiece(vocabulary: Vocabulary, space_prefix: bool) -> tokenizers.Tokenizer:
    ids, unknown = _token_ids(vocabulary), vocabulary.text_of("unknown") or "<unk>"
    if unknown not in ids:
        raise faulty(vocabulary.keys, "its token for unknown text is marked as unused")
    merges = _listed_merges(vocabulary, ids) if vocabulary.model == "gemma4" else _merges_by_score(vocabulary)
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    built = tokenizers.Tokenizer(model)
    # Text after a control token gets a space unless it has one. That suits both Llama 2's "<s>[INST]" and Mistral's
    # "[INST] Hello", and a file does not record which convention its original had.
    built.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "always" if space_prefix else "never", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    built.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(space_prefix))])
    return built


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best-scoring token, and the leftmost among equals.

    Ranking the longer left part first does the same in runs of spaces, whose tokens all have one score.
    """
    scores = vocabulary.keys.array("scores", float, len(vocabulary.tokens))
    entries = zip(vocabulary.tokens, scores, vocabulary.types, strict=True)
    pieces = {token: score for token, score, kind in entries if kind == NORMAL}
    if max(map(len, pieces), default=0) > 512:  # SentencePiece's own limit; the search below is quadratic in it
        raise faulty(vocabulary.keys, "a token is longer than 512 characters")
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in pieces.items()
        for cut in range(1, len(token))
        if token[:cut] in pieces and token[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]
