"""Each module here lists in `ADAPTERS` a `BlockAdapter` for each class of block of one family of transformers."""
