"""Tokenizers: plain bytes, RWKV World and Hugging Face's."""
