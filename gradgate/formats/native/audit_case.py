"""Writes and reads the case of a failed audit as one HDF5 file, as specified in docs/formats.md."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
import numpy as np

from gradgate.formats.native.hdf5 import Format, text_attribute, write_arrays
from gradgate.gpu.tensor import BFLOAT16
from gradgate.oracle.spec.config import Precision
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.audit.saved import Content, SavedCall, SavedCase
from gradgate.parity.compare.sampling import HeadLayout, Sample
from gradgate.parity.ops import REFERENCES

AUDIT_CASE = Format("gradgate-audit", version=1, noun="audit case")


class _Description(msgspec.Struct):
    summary: str
    precision: Precision
    hopper: bool
    processors: Annotated[int, msgspec.Meta(ge=2, lt=2**16)]
    calls: Annotated[list[SavedCall], msgspec.Meta(min_length=1)]
    tensors: list[
        tuple[tuple[int, ...], Literal["bfloat16", "float32", "float64", "int32", "uint8"]]
    ]
    sample: tuple[HeadLayout, str, int, list[tuple[tuple[str, int], list[int]]]]


def write_audit_case(path: Path, case: SavedCase) -> None:
    sample = case.sample
    assert sample
    fields = {name: getattr(case, name) for name in _Description.__struct_fields__}
    fields["sample"] = sample.geometry, sample.kinds, sample.seed, list(sample.notable.items())
    with AUDIT_CASE.created(path) as file:
        file.attrs["case"] = np.bytes_(msgspec.json.encode(fields, enc_hook=np.generic.item))
        contents = file.create_group("contents", track_order=True)
        for number, (tensor, indices, values) in enumerate(case.contents):
            group = contents.create_group(str(number))
            group.attrs["tensor"] = tensor
            bits = values.view(np.uint16) if values.dtype == BFLOAT16 else values
            write_arrays(group, {"values": bits} | {f"axis{i}": x for i, x in enumerate(indices)})


def read_audit_case(path: Path) -> SavedCase:
    with AUDIT_CASE.opened(path) as file:
        described = msgspec.json.decode(text_attribute(file, "case"), type=_Description)
        for call in described.calls:
            if call.op not in REFERENCES:
                raise GradgateError(f"{path} is a case of {call.op!r}; upgrade gradgate.")
        contents = []
        for group in file["contents"].values():
            tensor = int(group.attrs["tensor"])
            shape, dtype = described.tensors[tensor]
            indices = [group[f"axis{i}"][...] for i in range(len(shape))]
            contents.append(Content(tensor, indices, group["values"][...].view(dtype)))
        *_, notable = described.sample
        fields = msgspec.structs.asdict(described)
        fields["sample"] = Sample(*described.sample[:3], dict(notable))
        return SavedCase(**fields, contents=contents)
