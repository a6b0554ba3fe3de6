"""How each peer loads and adapts a model, and how to tell that it took its fast paths."""

from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from gradgate.oracle.spec.config import Quantization
from gradgate.oracle.spec.lora import Lora

Model = Any


class SlowPathError(Exception):
    """The peer did not run as fast as it can, so its time would flatter ours."""


@dataclass(frozen=True)
class Peft:
    lora: Lora
    quantize: Quantization | None
    recompute: bool
    T: int

    def load(self, folder: str, device: torch.device) -> Model:
        """Load and adapt a model. `prepare_model_for_kbit_training` would make its head float32."""
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.bfloat16,
            device_map={"": device},
            attn_implementation="sdpa",
            quantization_config=self._nf4() if self.quantize else None,
        )
        if self.recompute:  # the reentrant kind costs the host less
            model.gradient_checkpointing_enable(
                gradient_checkpointing_kwargs={"use_reentrant": True}
            )
            model.enable_input_require_grads()
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **self._adapter()))
        for module in model.modules():
            if isinstance(module, LoraLayer):  # or each input goes to float32 and back
                module.cast_input_dtype_enabled = False
        return model

    def check(self, model: Model, output: Any) -> None:
        """Raise `SlowPathError` unless the forward pass that gave `output` took the fast paths."""

    def variant(self, model: Model) -> str | None:
        """Return a suffix for the peer's name, if it ran otherwise than it usually does."""
        return None

    def _adapter(self) -> dict[str, Any]:
        return {
            "r": self.lora.rank,
            "lora_alpha": self.lora.alpha,
            "lora_dropout": 0.0,
            "use_rslora": self.lora.rank_stabilized,
            "target_modules": [f"{target}_proj" for target in self.lora.targets],
        }

    def _nf4(self) -> BitsAndBytesConfig:
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=self.quantize == "nf4-double",
            bnb_4bit_compute_dtype=torch.bfloat16,
        )


class PeftLiger(Peft):
    def load(self, folder: str, device: torch.device) -> Model:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3

        apply_liger_kernel_to_qwen3(
            rope=True, rms_norm=True, swiglu=True, fused_linear_cross_entropy=True
        )
        return super().load(folder, device)

    def check(self, model: Model, output: Any) -> None:
        _check_fused_loss(output)
        for layer in _layers(model):
            parts = layer.mlp, layer.input_layernorm, layer.self_attn.q_norm
            _check_from("liger_kernel", *(part.forward for part in parts))


class Unsloth(Peft):
    def load(self, folder: str, device: torch.device) -> Model:
        """Load and adapt a model. Unsloth's NF4 always has double quantisation.

        Like ours, its checkpoints stay on the GPU: the setting "unsloth" would offload them.
        """
        from unsloth import FastLanguageModel

        model, _ = FastLanguageModel.from_pretrained(
            folder,
            max_seq_length=self.T,
            dtype=torch.bfloat16,
            device_map={"": device.index},
            load_in_4bit=bool(self.quantize),
            use_gradient_checkpointing=self.recompute,
            offload_embedding=False,
            fix_tokenizer=False,
        )
        return FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=self.recompute, **self._adapter()
        )

    def check(self, model: Model, output: Any) -> None:
        _check_fused_loss(output)
        for layer in _layers(model):
            _check_from("unsloth.kernels", layer.mlp.forward)
            _check_from("unsloth.kernels", layer.self_attn.apply_qkv, layer.self_attn.apply_o)

    def variant(self, model: Model) -> str | None:
        """Report a block that failed to compile, which Unsloth then runs eagerly, in mode 0."""
        compiled = all(getattr(layer, "_unsloth_block_mode", 0) for layer in _layers(model))
        return None if compiled else "uncompiled"


PEERS = {"peft": Peft, "peft-liger": PeftLiger, "unsloth": Unsloth}


def _layers(model: Model) -> Any:
    return model.get_base_model().model.layers


def _check_fused_loss(output: Any) -> None:
    if isinstance(output.logits, torch.Tensor):
        raise SlowPathError("It made all the logits, so its fused loss was not in use.")


def _check_from(package: str, *functions: Any) -> None:
    for function in functions:
        if not function.__module__.startswith(package):
            raise SlowPathError(f"{function.__qualname__} ran in place of code from {package}.")
