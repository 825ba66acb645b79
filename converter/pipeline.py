"""The conversion, stage by stage: open, simplify and fuse, quantize, place, check."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

from pocketgraph.converter import naming, passes, settings
from pocketgraph.converter import quantize as quantizer
from pocketgraph.converter.check import Check, Precision, check_capture, check_conversion, warn_of_damage
from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.options import Effort, Progress, QuantizeOptions, Scheme, silent
from pocketgraph.converter.result import Converted, Report
from pocketgraph.converter.sources import Location, Source, locate, open_source
from pocketgraph.converter.targets import Format, check_target, with_fixed_sizes
from pocketgraph.devices import Profile, load_profile
from pocketgraph.runtime.data.samples import Sample, Samples, load_samples, random_samples
from pocketgraph.schema import ops
from pocketgraph.schema.errors import BudgetError, Error, Notice, require
from pocketgraph.schema.files import PathLike
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import DType, Rounding
from pocketgraph.schema.verify import verify

_CHECKED_SAMPLES = 16
_STATIC_SCHEMES = Scheme.INT8, Scheme.INT16X8


def convert(
    source: Any,
    example_inputs: Any = None,
    *,
    to: str = "flatbuf",
    quantize: str | None = None,
    calibration: Any = None,
    effort: str = "fast",
    rounding: str | None = None,
    min_sqnr: float | None = None,
    keep_float: str | Iterable[str] | None = None,
    device: PathLike = "host",
    place: Mapping[str, str] | Iterable[str] | None = None,
    input_shape: Mapping[str, Any] | Iterable[str] | None = None,
    channels_last: bool = False,
    io_type: str = "float32",
    target: str = "portable",
    mean: str | float | Sequence[float] | None = None,
    std: str | float | Sequence[float] | None = None,
    resize: int | None = None,
    labels: PathLike | Sequence[str] | None = None,
    disable_pass: str | Iterable[str] | None = None,
    progress: Progress = silent,
) -> Converted:
    """Convert a pocketgraph or PyTorch module, a function, or a model file. The keywords are the command's flags.

    `calibration` is a path, "synthetic", arrays stacked on their first axis, or an iterable of arrays, tuples or dicts.
    `progress(items, description, total)` wraps each long loop, as `tqdm` does.
    """
    format = settings.choose("--to", to, Format)
    options = QuantizeOptions(
        scheme=settings.choose("--quantize", quantize or "none", Scheme),
        effort=settings.choose("--effort", effort, Effort),
        min_sqnr=min_sqnr,
        io_type=settings.choose("--io-type", io_type, (DType.FLOAT32, DType.INT8, DType.UINT8)),
    )
    require(min_sqnr is None or isinstance(min_sqnr, Real), f"--min-sqnr is {min_sqnr!r}; give a number of dB")
    require(isinstance(device, str | os.PathLike), f"--device is {device!r}; give a name or a profile's path")
    profile, pins = load_profile(device), settings.pairs("--place", "'layer1.*=gpu'", place)
    disabled = settings.several("--disable-pass", disable_pass)
    check_target(format, target)
    require(not pins or format is Format.FLATBUF, f"--to {format} stores no placement; leave out --place")

    source = locate(source) if isinstance(source, str | os.PathLike) else source
    read = files_read(source, calibration, labels, device)
    shapes = settings.shape_texts(input_shape)
    opened = open_source(source, example_inputs, settings.parse_shapes(shapes))
    original = _annotated(Annotations(source_shapes=shapes).on(opened.model), rounding, mean, std, resize, labels)
    planned = format is Format.FLATBUF and bool(profile.accelerators or pins)
    integers = options.scheme in _STATIC_SCHEMES or Precision.of(original) is Precision.QUANTIZED
    if format is Format.C or (planned and profile.npu and integers):
        original = with_fixed_sizes(original, "--to c" if format is Format.C else f"the NPU of {profile.name}")

    calibration = opened.calibration if calibration is None else calibration
    options = replace(options, synthetic=isinstance(calibration, str) and calibration == "synthetic")
    samples = _calibration(calibration, original, options, disabled, progress)
    options = _settled(options, samples, profile, format, original)

    floats = naming.with_unique_names(passes.optimize(original, disabled))
    moved = passes.channels_first_inputs(floats.entry()) if channels_last else frozenset()
    if channels_last:
        floats = passes.channels_last(floats)

    def as_floats(sample: Sample) -> Sample:
        return {n: x.transpose(0, 2, 3, 1).copy() if n in moved else x for n, x in sample.items()}

    model, notes, result = floats, tuple[str, ...](), None
    if options.scheme is not Scheme.NONE:
        globs = settings.several("--keep-float", keep_float)
        kept = tuple(part for glob in globs for part in naming.covering(glob, floats))
        result = quantizer.quantize(
            floats, replace(options, keep_float=kept), samples and samples.map(as_floats), progress
        )
        if not result.budget_met:
            raise BudgetError(f"--min-sqnr {min_sqnr:g} cannot be met ({'; '.join(result.notes)}); lower it")
        model, notes = result.model, result.notes
        if model.preprocessing != floats.preprocessing:
            model = Annotations(source_preprocessing=floats.preprocessing).on(model)
    model = naming.with_unique_names(model)

    check: Check | None = None
    try:
        trial, inputs = _trial_samples(opened, original, samples, result.held_out if result else (), options.synthetic)
        check_capture(opened, trial[0])
        check = check_conversion(
            original, model, trial, lambda x: quantizer.as_inputs(floats, model, as_floats(x)), inputs, progress
        )
    except Error as error:
        if samples is not None:
            raise
        warnings.warn(f"the result was not checked, for want of --calibration samples: {error}", Notice, stacklevel=2)
    if check is not None and min_sqnr is None:
        flags = ["--min-sqnr 25", "--keep-float"] if samples else ["--calibration with real samples", "--keep-float"]
        warn_of_damage(check, model, result, trial.map(as_floats), flags)

    if check is not None and check.outputs and result is not None:
        model = replace(model, metadata={**model.metadata, "sqnr_db": f"{check.sqnr:.1f}", "checked_on": check.inputs})
        if format is Format.FLATBUF and (shares := result.noise_shares(trial.map(as_floats))):
            model = replace(model, metadata={**model.metadata, "noise_by_layer": json.dumps(shares)})

    if planned:
        from pocketgraph.converter import partition

        model = partition.place(
            model, profile, [(part, to) for glob, to in pins for part in naming.covering(glob, model)]
        )
    verify(model)
    return Converted(model, Report(format, target, read, options.scheme, original.node_count, check, notes))


def files_read(source: Any, *others: Any) -> tuple[Path, ...]:
    """Those of a conversion's arguments that may name a file."""
    given = source.path if isinstance(source, Location) else None, *others
    return tuple(Path(name) for name in given if isinstance(name, str | os.PathLike))


def _annotated(model: Model, rounding: str | None, mean: Any, std: Any, resize: Any, labels: Any) -> Model:
    model = settings.with_preprocessing(model, mean, std, resize)
    model = replace(
        model,
        entries=tuple(replace(entry, plan=None) for entry in model.entries),
        profile="",
        rounding=model.rounding if rounding is None else settings.choose("--rounding", rounding, Rounding),
        labels=model.labels if labels is None else settings.read_labels(labels),
    )
    settings.check_labels(model)
    verify(model)
    return model


def _calibration(
    data: Any, model: Model, options: QuantizeOptions, disabled: Sequence[str], progress: Progress
) -> Samples | None:
    if data is None:
        return None

    def with_batch_norms() -> Model:
        return passes.optimize(model, {*disabled, "fold_batch_norm"})

    if options.synthetic:
        return quantizer.synthesize(with_batch_norms(), progress)
    samples = load_samples(data() if callable(data) else data, model.entry(), model.preprocessing, real=True)
    for _ in progress(samples, "Reading the samples", len(samples)):  # A bad one should stop the work before it starts.
        pass
    if options.scheme in _STATIC_SCHEMES:
        quantizer.check_samples(with_batch_norms(), samples)
    return samples


def _settled(
    options: QuantizeOptions, samples: Samples | None, profile: Profile, format: Format, model: Model
) -> QuantizeOptions:
    """The options once it is known whether there are samples."""
    edges = {value.dtype for value in (*model.entry().inputs.values(), *model.entry().outputs.values())}
    if edges == {options.io_type} and quantizer.is_quantized(model):  # It is as asked, so nothing is to be done.
        options = replace(options, io_type=DType.FLOAT32)
    if options.scheme is Scheme.NONE:
        require(options.io_type is DType.FLOAT32, f"--io-type {options.io_type} needs --quantize int8")
        require(options.min_sqnr is None, "--min-sqnr is a budget for quantization; add --quantize")
    plain = options.io_type is DType.FLOAT32 and options.min_sqnr is None
    if options.scheme is not Scheme.NONE and quantizer.is_quantized(model):
        require(plain, "the model is already quantized; --io-type and --min-sqnr need its float source")
        warnings.warn("the model is already quantized, and keeps its scales", Notice, stacklevel=3)
        return replace(options, scheme=Scheme.NONE)
    if options.scheme is Scheme.INT8 and samples is None:
        advice = "give --calibration a folder of real samples, or 'synthetic'"
        require(profile.npu is None, f"the NPU of {profile.name} needs integer activations; {advice}")
        require(options.io_type is DType.FLOAT32, f"--io-type {options.io_type} needs integer activations; {advice}")
        warnings.warn(f"with no samples, int8 is int8-dynamic; for full-integer, {advice}", Notice, stacklevel=3)
        options = replace(options, scheme=Scheme.INT8_DYNAMIC)
    integer_only = format is Format.TFLITE or model.rounding is Rounding.FIXED or profile.npu is not None
    return replace(options, float_accumulators=not integer_only)


def _trial_samples(
    source: Source, model: Model, samples: Samples | None, held_out: Sequence[int], synthetic: bool
) -> tuple[Samples, str]:
    """The most real inputs that there are to check the result on, and what to call them."""
    if samples is not None and held_out and not synthetic:
        return samples.select(held_out), f"{len(held_out)} samples kept out of calibration"
    if samples is not None:
        chosen = samples.spread(_CHECKED_SAMPLES)
        return chosen, f"{len(chosen)} of the {len(samples)} {'synthetic' if synthetic else 'calibration'} samples"
    if source.example_inputs is not None:
        try:
            examples = load_samples(source.example_inputs, model.entry(), whole=True)
            loops = any(isinstance(node.op, ops.While) for node in model.graph.walk())  # Noise might never end one.
            if loops or any(array.size > 1 and array.min() < array.max() for array in examples[0].values()):
                return examples, "the example inputs"
        except Error:  # --input-shape has asked for other sizes.
            pass
    return random_samples(model.entry(), 2), "random inputs"
