"""What is raced: each peer's own file, and our conversion of the same model with the same inputs and outputs."""

import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import numpy as np

import pocketgraph as pg
from benchmarks.speed.contenders import LITERT, ONNX_RUNTIME, OPENVINO
from benchmarks.zoo import TITLES
from pocketgraph.runtime.data.samples import random_samples
from pocketgraph.schema import reader
from pocketgraph.schema.work import multiply_accumulates

UNSEEN = "regnety_004", "ghostnet_100", "densenet121", "convnext_atto", "vit_tiny_patch16_224", "mobilevit_xxs"
REFUSED_BY_LITERT = ("tflm_person_detect_int8",)
"""Public files that cannot be raced. This one, from tflite-micro, has a `quantized_dimension` that is out of range."""
_CALIBRATION_SAMPLES = 8
"""Speed does not depend on how good the scales are."""


@dataclass(frozen=True)
class Pairing:
    ours: Path
    theirs: Path
    peers: tuple[str, ...]
    samples: Path | None = None

    @cached_property
    def inputs(self) -> list[np.ndarray]:
        """Seeded, but for the tokens of a text model."""
        entry = reader.load(self.ours, checksum=False).entry()
        if self.samples is None:
            return list(random_samples(entry)[0].values())
        with np.load(self.samples) as file:
            return [file[name][:1] for name in entry.input_names]

    @property
    def macs(self) -> int:
        return sum(map(multiply_accumulates, reader.load(self.ours, checksum=False).entry().graph.nodes))


@dataclass(frozen=True)
class Case:
    name: str
    precision: str
    pairings: tuple[Pairing, ...]


@dataclass(frozen=True)
class Files:
    """Makes each file once, in `cache`."""

    zoo: Path
    cache: Path
    models: str = "*"
    """A glob for the names of the cases."""

    def converted(self, source: Path, name: str, calibration: Path | None = None, **options: object) -> Path:
        path = self.cache / f"{name}.pocket"
        if not path.exists():
            if calibration:
                with np.load(calibration) as file:
                    options["calibration"] = {key: file[key][:_CALIBRATION_SAMPLES] for key in file}
            pg.convert(source, **options).save(path)
        return path

    def exported(self, *names: str) -> list[Path]:
        paths = [self.cache / f"{name}.onnx" for name in names]
        if missing := [path.stem for path in paths if not path.exists()]:
            script = Path(__file__).with_name("export.py")
            subprocess.run([self.zoo / "venv-torch/bin/python", "-I", script, self.cache, *missing], check=True)
        return paths

    def zoo_cases(self) -> Iterator[Case]:
        for name, title in TITLES.items():
            if fnmatchcase(title, self.models):
                yield Case(title, "fp32", tuple(self._zoo_pairings(name, "f32")))
                yield Case(title, "int8", tuple(self._zoo_pairings(name, "int8")))

    def _zoo_pairings(self, name: str, suffix: str) -> Iterator[Pairing]:
        """TFLite image models take channels last, in int8 if quantized. ONNX ones take float, channels first.

        The peers' int8 files have no wider layers, so ours have none.
        """
        source, stem, samples = self.zoo / f"{name}.pt2", f"{name}.{suffix}", self.zoo / f"{name}.calibration.npz"
        tflite, onnx = self.zoo / f"{stem}.tflite", self.zoo / f"{stem}.onnx"
        if name == "minilm":
            ours = self.converted(source, stem, quantize="int8-dynamic" if suffix == "int8" else None)
            yield Pairing(ours, tflite, (LITERT,), samples)
            yield Pairing(ours, onnx, (ONNX_RUNTIME, OPENVINO), samples)
            return
        options = {"quantize": "int8", "calibration": samples, "no_widen": True} if suffix == "int8" else {}
        edges = {"channels_last": True, "io_type": "int8" if options else "float32"}
        yield Pairing(self.converted(source, f"{stem}.last", **options, **edges), tflite, (LITERT,))
        yield Pairing(self.converted(source, stem, **options), onnx, (ONNX_RUNTIME, OPENVINO))

    def free_minilm(self) -> Path:
        (source,) = self.exported("minilm_free")
        return self.converted(source, source.stem, quantize="int8-dynamic")

    def public_cases(self, folder: Path) -> Iterator[Case]:
        for path in sorted(folder.glob(f"{self.models}.tflite")):
            if path.stem not in REFUSED_BY_LITERT:
                yield Case(path.stem, "", (Pairing(self.converted(path, path.stem), path, (LITERT,)),))

    def unseen_cases(self) -> Iterator[Case]:
        for path in self.exported(*(name for name in UNSEEN if fnmatchcase(name, self.models))):
            yield Case(path.stem, "fp32", (Pairing(self.converted(path, path.stem), path, (ONNX_RUNTIME, OPENVINO)),))
