"""File readers, batching and packing, masking."""
