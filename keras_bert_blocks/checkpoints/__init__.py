"""Hugging Face checkpoint folders, in and out."""
