"""Each module here lists in `ADAPTERS` the `VaeAdapter` of one family of VAEs."""
