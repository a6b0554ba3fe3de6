"""How each peer loads and adapts a model, and how to tell that it took its fast paths."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar
from unittest.mock import patch

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from gradgate.oracle.spec.families.qwen3 import Qwen3
from gradgate.oracle.spec.families.transformer import TransformerConfig
from gradgate.oracle.spec.layers import DeltaNet
from gradgate.parity.peers.checks import SlowPathError, check_from, check_recorded

Model = Any


@dataclass(frozen=True)
class Peft:
    config: TransformerConfig
    recompute: bool
    T: int

    def load(self, folder: str, device: torch.device) -> Model:
        """Load and adapt a model. `prepare_model_for_kbit_training` would make its head float32.

        SDPA would take a window as a dense mask, where FlexAttention skips the blocks outside it.
        """
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.bfloat16,
            device_map={"": device},
            attn_implementation="flex_attention" if self.config.window else "sdpa",
            quantization_config=self._nf4() if self.config.quantize else None,
        )
        if self.recompute:  # the reentrant kind costs the host less
            model.gradient_checkpointing_enable(
                gradient_checkpointing_kwargs={"use_reentrant": True}
            )
            model.enable_input_require_grads()
        if not self.config.lora:
            return model
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **self._adapter()))
        for module in model.modules():
            if isinstance(module, LoraLayer):  # or each input goes to float32 and back
                module.cast_input_dtype_enabled = False
        return model

    def forward(self, model: Model, tokens: Tensor) -> Any:
        return model(input_ids=tokens, labels=tokens, **self.forward_options)

    @property
    def forward_options(self) -> dict[str, Any]:
        return {}

    def check(self, model: Model, output: Any) -> None:
        """Raise `SlowPathError` unless the forward pass that gave `output` took the fast paths."""

    def variant(self, model: Model) -> str | None:
        """Return a suffix for the peer's name, if it ran otherwise than it usually does."""
        return None

    def _adapter(self) -> dict[str, Any]:
        lora = self.config.lora
        assert lora
        return {
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0,
            "use_rslora": lora.rank_stabilized,
            "target_modules": [self.config.projections[x].split(".")[-1] for x in lora.targets],
        }

    def _nf4(self) -> BitsAndBytesConfig:
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=self.config.quantize == "nf4-double",
            bnb_4bit_compute_dtype=torch.bfloat16,
        )


class PeftLiger(Peft):
    """PEFT with Liger's norms, RoPE, gated MLP and fused loss, and the fastest Gated DeltaNet."""

    patches: ClassVar = {"qwen3": "qwen3", "qwen3_5_text": "qwen3_5", "gemma3_text": "gemma3_text"}

    def load(self, folder: str, device: torch.device) -> Model:
        name = f"apply_liger_kernel_to_{self.patches[self.config.family]}"
        getattr(import_module("liger_kernel.transformers"), name)()
        if self.config.mixers(DeltaNet):
            from gradgate.parity.peers.transformer.delta_net import use_fused_kernels

            use_fused_kernels()
        return super().load(folder, device)

    @property
    def forward_options(self) -> dict[str, Any]:
        """With the largest vocabularies, the loss would read the head anew for each 128 tokens."""
        return {"chunk_mem_const": 8} if self.config.vocab_size > 200_000 else {}

    def check(self, model: Model, output: Any) -> None:
        _check_fused_loss(output)
        for layer in _layers(model):
            check_from("liger_kernel", layer.mlp.forward, layer.input_layernorm.forward)
        if self.config.mixers(DeltaNet):
            check_recorded(
                output.loss, "flash_qla", "fla.modules.causal_conv1d", "fla.modules.norm"
            )


class Unsloth(Peft):
    fp8: ClassVar = False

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
            load_in_4bit=bool(self.config.quantize),
            load_in_fp8=self.fp8,
            use_gradient_checkpointing=self.recompute,
            offload_embedding=False,
            fix_tokenizer=False,
        )
        return FastLanguageModel.get_peft_model(
            model, use_gradient_checkpointing=self.recompute, **self._adapter()
        )

    def check(self, model: Model, output: Any) -> None:
        """Only Qwen3 has layers that Unsloth wrote by hand. The others it compiles."""
        _check_fused_loss(output)
        if isinstance(self.config, Qwen3):
            for layer in _layers(model):
                check_from("unsloth.kernels", layer.mlp.forward)
                check_from("unsloth.kernels", layer.self_attn.apply_qkv, layer.self_attn.apply_o)
        if self.config.window and model.config._attn_implementation in ("eager", "sdpa"):
            raise SlowPathError("Its attention took the window as a dense mask.")
        if self.config.mixers(DeltaNet):
            self._check_delta_rule(output)

    def variant(self, model: Model) -> str | None:
        """Report a block that failed to compile, which Unsloth then runs eagerly, in mode 0."""
        compiled = all(getattr(layer, "_unsloth_block_mode", 0) for layer in _layers(model))
        return None if compiled else "uncompiled"

    def _check_delta_rule(self, output: Any) -> None:
        if not import_module("unsloth.models._block_compile")._GDN_OP[0]:
            raise SlowPathError("Its delta rule was not part of its compiled blocks.")


class UnslothQla(Unsloth):
    """Unsloth with FlashQLA's delta rule, which is faster, but splits each compiled block."""

    def _check_delta_rule(self, output: Any) -> None:
        check_recorded(output.loss, "flash_qla")


class UnslothFp8(Unsloth):
    """Unsloth with frozen weights in FP8, scaled by rows. Its backward dequantises them."""

    fp8 = True

    def load(self, folder: str, device: torch.device) -> Model:
        with patch("tempfile.tempdir", str(Path.cwd())):  # or its FP8 copy would stay in /tmp
            return super().load(folder, device)

    def check(self, model: Model, output: Any) -> None:
        super().check(model, output)
        for layer in _layers(model):
            if type(layer.mlp.up_proj.base_layer.weight).__name__ != "Float8Tensor":
                raise SlowPathError("Its weights were not in FP8.")


def unwrapped(model: Model) -> Model:
    """Return transformers' own model, with any adapter in its layers."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _layers(model: Model) -> Any:
    return unwrapped(model).model.layers


def _check_fused_loss(output: Any) -> None:
    if isinstance(output.logits, torch.Tensor) and output.logits.numel():
        raise SlowPathError("It made all the logits, so its fused loss was not in use.")
