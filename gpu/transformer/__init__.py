"""Llama, Qwen2 and Qwen3, with LoRA. A layer's `forward` keeps what its `backward` needs."""
