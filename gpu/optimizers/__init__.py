"""The optimisers on the device, one a file. They work on flat buffers (segments, SEGMENT)."""

from gradgate.gpu.optimizers.adamw import DeviceAdamW
from gradgate.gpu.optimizers.muon import DeviceMuon
from gradgate.oracle.spec.optimizers import AdamW, Muon

OPTIMIZERS = {AdamW: DeviceAdamW, Muon: DeviceMuon}
