"""Writes .pth files as torch.save does, opcode by opcode, so that they can also be wrong."""

import pickle
import zipfile

import numpy as np

KINDS = {"bfloat16": "BFloat16", "float16": "Half", "float32": "Float", "int64": "Long"}


def _value(value):
    return pickle.dumps(value, protocol=2)[2:-1]


def call(module, name, *arguments):
    return f"c{module}\n{name}\n(".encode() + b"".join(arguments) + b"tR"


def view(key, storage, offset, shape, strides):
    kind = f"ctorch\n{KINDS[storage.dtype.name]}Storage\n".encode()
    where = _value(key) + _value("cpu") + _value(storage.size)
    reference = b"(" + _value("storage") + kind + where + b"tQ"
    layout = map(_value, (offset, shape, strides, False))
    hooks = call("collections", "OrderedDict")
    return call("torch._utils", "_rebuild_tensor_v2", reference, *layout, hooks)


def write_entries(path, entries, storages):
    items = b"".join(_value(name) + entry for name, entry in entries.items())
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02}(" + items + b"u.")
        for key, storage in storages.items():
            archive.writestr(f"model/data/{key}", storage.tobytes())
    return path


def write_pth(path, tensors):
    entries = {
        name: view(name, t, 0, t.shape, tuple(s // t.itemsize for s in t.strides))
        for name, t in zip(tensors, map(np.ascontiguousarray, tensors.values()), strict=True)
    }
    return write_entries(path, entries, tensors)
