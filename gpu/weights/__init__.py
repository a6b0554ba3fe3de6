"""Where a model's weights live on the device: trainable, frozen, quantised or sharded."""
