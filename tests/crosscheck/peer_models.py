"""Models as transformers loads them, on the CPU."""

import torch
import transformers
from torch.overrides import TorchFunctionMode

import gradgate
from tests.oracle_.samples import error

IDS = [[5, 200, 7, 7, 90, 1, 33]]
TOLERANCE = 1e-5  # the peer runs in float32


def peer_model(folder, dtype=torch.float32, **options):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=dtype, device_map="cpu", **options)


def assert_equal_logits(peer, source, **options):
    ours = gradgate.load(source, backend="cpu", precision="strict", **options).logits(IDS)
    assert error(ours, peer(torch.tensor(IDS)).logits.detach().numpy()) < TOLERANCE


def in_4_bits(folder, double):
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=double,
        bnb_4bit_compute_dtype=torch.float32,
    )
    return peer_model(folder, quantization_config=settings)


class InFloat64(TorchFunctionMode):
    """Within it, float32 means float64, which transformers' norms, RoPE and softmax then keep."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        def widened(value):
            is_cast = value is torch.float32 and function is not torch.Tensor.view
            return torch.float64 if is_cast else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        options = {name: widened(value) for name, value in (options or {}).items()}
        return function(*map(widened, arguments), **options)

    def __enter__(self):
        torch.set_default_dtype(torch.float64)
        return super().__enter__()

    def __exit__(self, *failure):
        torch.set_default_dtype(torch.float32)
        return super().__exit__(*failure)
