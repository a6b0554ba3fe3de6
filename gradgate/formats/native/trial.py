"""Writes and reads a fuzzed case as one HDF5 file, as specified in docs/formats.md."""

import json
from pathlib import Path
from typing import get_args

import numpy as np

from gradgate.files import trying_to
from gradgate.formats.native.hdf5 import (
    Format,
    read_config,
    text_attribute,
    write_arrays,
    write_config,
)
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.layers import Activation
from gradgate.parity.fuzz.subjects import SUBJECTS
from gradgate.parity.fuzz.trial import Trial

TRIAL = Format("gradgate-trial", version=1, noun="fuzzed case")


def write_trial(path: Path, trial: Trial) -> None:
    settings = dict(trial.inputs)
    arrays = {n: settings.pop(n) for n, x in trial.inputs.items() if isinstance(x, np.ndarray)}
    with TRIAL.created(path) as file:
        if "config" in settings:
            write_config(file, settings.pop("config"))
        file.attrs.update(
            subject=np.bytes_(trial.subject),
            precision=np.bytes_(trial.precision),
            settings=np.bytes_(json.dumps(settings)),
        )
        write_arrays(file.create_group("arrays", track_order=True), arrays)


def read_trial(path: Path) -> Trial:
    with trying_to(f"read {path}"):
        path.open("rb").close()  # `opened` would call a folder a damaged file
    with TRIAL.opened(path) as file:
        subject = text_attribute(file, "subject")
        if subject not in SUBJECTS:
            raise GradgateError(f"{path} is a case of {subject!r}; upgrade gradgate.")
        stored = text_attribute(file, "precision")
        (precision,) = (known for known in SUBJECTS[subject].precisions if known == stored)
        config = {"config": read_config(file, path)} if "config" in file.attrs else {}
        arrays = {name: dataset[...] for name, dataset in file["arrays"].items()}
        settings = json.loads(text_attribute(file, "settings"))
        numbers = all(
            isinstance(x, int | float) or x in get_args(Activation) for x in settings.values()
        )
        if not numbers or not all(x.dtype.kind in "if" and x.size for x in arrays.values()):
            raise ValueError("an input is not made of numbers")
        if not 2 <= settings.get("processors", 2) < 2**16:  # a cluster takes two
            raise ValueError("no GPU has that many processors")
        return Trial(subject, precision, {**config, **arrays, **settings})
