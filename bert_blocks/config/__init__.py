"""The architecture as data: its fields, its presets, their rules and their counts."""
