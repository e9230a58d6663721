"""Attention over a cache of keys and values, for a decoder's steps and for its prompts."""
