"""Models as transformers loads them, on the CPU."""

import torch
import transformers


def peer_model(folder, dtype=torch.float32, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=dtype, device_map="cpu", **options)


def in_4_bits(folder, double):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return peer_model(folder, quantization_config=settings)
