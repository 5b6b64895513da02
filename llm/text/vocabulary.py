"""A file's tokens, and the roles that its metadata gives them."""

from ...gguf import GGUFFile
from ...gguf.metadata import Keys

# The values of tokenizer.ggml.token_type.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names one end token, but a chat model may end with any of these.
_ENDINGS = frozenset(
    {
        *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>", "<eos>"),
        *("<end_of_turn>", "<end_of_utterance>", "<EOT>", "[EOT]", "[EOS]", "<\uff5cend▁of▁sentence\uff5c>"),
        *("<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "_<EOT>", "[e~["),
        *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>", "<REPO>"),
    }
)
# Beside either pair, "<|end|>" closes one message of a reply that goes on.
_LATER_ENDINGS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})


class Vocabulary:
    def __init__(self, file: GGUFFile) -> None:
        self.keys = Keys(file, "tokenizer.ggml.")
        self.model = self.keys.text("model")
        self.tokens = self.keys.array("tokens", str)
        self.types = self.keys.array("token_type", int, len(self.tokens))
        for index, token in enumerate(self.tokens):
            if token in _ENDINGS and self.types[index] in (NORMAL, UNUSED) and not self._is_html(index):
                self.types[index] = CONTROL  # some conversions lose the type, and llama.cpp restores it too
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
        goes_on = any(pair <= self.added.keys() for pair in _LATER_ENDINGS)
        named = map(self.added.get, _ENDINGS - {"<|end|>"} if goes_on else _ENDINGS)
        return frozenset(index for index in (*map(self.id_of, _ENDING_ROLES), *named) if index is not None)

    def _is_html(self, index: int) -> bool:
        """Qwen and Gemma have an ordinary `</s>`. One that ends a text is stated, or among the first three tokens."""
        return self.tokens[index] == "</s>" and index > 2 and index not in map(self.id_of, _ENDING_ROLES)
