"""A model's dense weights with its adapter folded in, computed when each is asked for."""

from dataclasses import replace

import numpy as np

from gradgate.models import Source
from gradgate.oracle.ops.nf4 import dequantize, quantize
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.lora import adapter_names
from gradgate.oracle.spec.nf4 import Nf4
from gradgate.oracle.spec.parameters import parameter_table, token_rows, trained_tokens


class Merged:
    """Merged tensors by name. `shapes` lists those of the model without its adapter."""

    def __init__(self, source: Source) -> None:
        self._config, self._weights = source.config, source.weights
        self._table = parameter_table(source.config)
        plain = parameter_table(replace(source.config, lora=None))
        self.shapes = {name: parameter.shape for name, parameter in plain.items()}

    def __getitem__(self, name: str) -> Array:
        """The tensor, in its stored type if nothing changes it, else in at least float32."""
        config, weight = self._config, self._weights[name]
        if self._table[name].quantized and not isinstance(weight, Nf4):
            # Training saw it rounded to 4 bits, so that is what the adapter corrects.
            weight = quantize(weight, double=config.quantize == "nf4-double")
        if isinstance(weight, Nf4):
            weight = dequantize(weight)
        if rows := token_rows(config).get(name):
            weight = weight.astype(np.float64 if weight.itemsize > 4 else np.float32)
            weight[trained_tokens(config)] = self._weights[rows]
        a, b = adapter_names(name.removesuffix(".weight"))
        if config.lora and a in self._table:
            with np.errstate(all="ignore"):  # `rounded` says so if anything overflowed
                update = np.asarray(self._weights[b]) @ np.asarray(self._weights[a])
                update *= config.lora.scale
                update += weight
            return update
        return weight
