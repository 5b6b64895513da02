"""A file's tokens, and the roles that its metadata gives them."""

from ..gguf import GGUFFile
from ..gguf.metadata import Keys

# The values of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one end token, but a chat model may end with any of these.
_ENDINGS = frozenset(
    {
        *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>", "<eos>"),
        *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<|fim_pad|>", "<fim_pad>", "<|fim_repo|>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    }
)


class Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self.keys = Keys(file, "tokenizer.ggml.")
        self.model = self.keys.text("model")
        self.tokens = self.keys.array("tokens", str)
        self.types = self.keys.array("token_type", int, len(self.tokens))
        # The tokens that are matched whole in a text, before the rest is split.
        self.added = {
            self.tokens[index]: index
            for index, kind in enumerate(self.types)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and self.tokens[index]
        }

    def id_of(self, role: str) -> int | None:
        key, default = f"{role}_token_id", _SENTENCEPIECE_IDS.get(role) if self.model == "llama" else None
        if key not in self.keys and default is None:
            return None
        return self.keys.integer(key, default, least=0, most=len(self.tokens) - 1)

    def text_of(self, role: str) -> str:
        index = self.id_of(role)
        return "" if index is None else self.tokens[index]

    def endings(self) -> frozenset[int]:
        """Only added tokens count by their text: Qwen has an ordinary `</s>`, for HTML."""
        stated = [self.id_of(role) for role in _ENDING_ROLES]
        return frozenset(index for index in (*stated, *map(self.added.get, _ENDINGS)) if index is not None)
