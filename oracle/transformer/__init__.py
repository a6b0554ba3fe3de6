"""Llama, Qwen2 and Qwen3, put together from the ops. Start reading at `model.py`.

Everything with a weight goes through `Modules`, called `m`. It alone knows about biases, adapters
and what is frozen, so the layers read the same for every kind of training.
"""
