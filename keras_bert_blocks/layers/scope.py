"""To be deleted with the lines marked SCOPE."""

AttentionScope = dict
