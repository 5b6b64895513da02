"""Between text and token ids: vocabularies, tokenizers and chat templates."""
