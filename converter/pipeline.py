"""The conversion, as a list of stages. Each takes the conversion so far and gives the next."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pocketgraph.converter import arithmetic as halves
from pocketgraph.converter import naming, passes
from pocketgraph.converter import quantize as quantizer
from pocketgraph.converter.check.conversion import Check, Versions, check_conversion
from pocketgraph.converter.check.findings import Mismatch, Tally, Verdict
from pocketgraph.converter.check.kernels import check_kernels, kernel_fault
from pocketgraph.converter.check.trials import Trial, main_trial
from pocketgraph.converter.formats.annotations import Annotations
from pocketgraph.converter.options import Effort, Progress, QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize.int4 import scheme as int4
from pocketgraph.converter.result import Conversion, Converted
from pocketgraph.converter.settings import (
    Settings,
    check_labels,
    choose,
    pairs,
    parse_shapes,
    read_labels,
    several,
    shape_texts,
    with_preprocessing,
)
from pocketgraph.converter.sources import Location, Source, locate, open_source
from pocketgraph.converter.targets import Format, check_sizes_from_data, with_fixed_sizes
from pocketgraph.devices import load_profile
from pocketgraph.runtime.data.metrics import Precision
from pocketgraph.runtime.data.samples import Sample, Samples, samples_by_entry
from pocketgraph.schema.errors import BudgetError, Error, Notice, quoted, require
from pocketgraph.schema.files import PathLike
from pocketgraph.schema.model import Model
from pocketgraph.schema.types import Arithmetic, DType, Rounding
from pocketgraph.schema.verify import verify

_ARITHMETICS = Arithmetic.FP32, Arithmetic.FP16
_STATIC_SCHEMES = Scheme.INT8, Scheme.INT16X8

_NOTABLE_SHARE = 0.1
"""A layer is blamed for noise from this share of the worst one's."""

_USABLE_DB = 20
"""What an int8 model is to keep on every output."""


def convert(
    source: Any,
    example_inputs: Any = None,
    *,
    to: str = "flatbuf",
    quantize: str | None = None,
    arithmetic: str | None = None,
    calibration: Any = None,
    effort: str = "fast",
    rounding: str | None = None,
    min_sqnr: float | None = None,
    keep_float: str | Iterable[str] | None = None,
    no_widen: bool = False,
    device: PathLike = "host",
    place: Mapping[str, str] | Iterable[str] | None = None,
    input_shape: Mapping[str, Any] | Iterable[str] | None = None,
    context: int | None = None,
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
    """Convert a module of ours or PyTorch's, a function, a file or "hf:ORG/NAME". The keywords are the flags.

    `calibration` is a path, "synthetic", arrays stacked on their first axis, or an iterable of arrays, tuples or dicts.
    For a model of several entry points, it may be a dict of those by their names, or a folder of folders so named.
    `progress(items, description, total)` wraps each long loop, as `tqdm` does.
    """
    require(isinstance(device, str | os.PathLike), f"--device is {device!r}; give a name or a profile's path")
    require(context is None or (type(context) is int and context > 0), f"--context is {context!r}; give a count")
    settings = Settings(
        format=choose("--to", to, Format),
        instruction_set=target,
        quantization=QuantizeOptions(
            scheme=choose("--quantize", quantize or "none", Scheme),
            effort=choose("--effort", effort, Effort),
            min_sqnr=min_sqnr,
            keep_float=several("--keep-float", keep_float),
            widen=not no_widen,
            io_type=choose("--io-type", io_type, (DType.FLOAT32, DType.INT8, DType.UINT8)),
        ),
        arithmetic=None if arithmetic is None else choose("--arithmetic", arithmetic, _ARITHMETICS),
        calibration=calibration,
        rounding=None if rounding is None else choose("--rounding", rounding, Rounding),
        profile=load_profile(device),
        pins=pairs("--place", "'layer1.*=gpu'", place),
        shapes=shape_texts(input_shape),
        channels_last=channels_last,
        preprocessing={"mean": mean, "std": std, "resize": resize},
        labels=None if labels is None else read_labels(labels),
        disabled_passes=several("--disable-pass", disable_pass),
        progress=progress,
    )
    source = locate(source) if isinstance(source, str | os.PathLike) else source
    opened = open_source(source, example_inputs, parse_shapes(settings.shapes), context)
    work = _Work(settings, opened, opened.model, opened.model, opened.model)
    for stage in _STAGES:
        work = stage(work)
    read, notes = files_read(source, calibration, labels, device), work.quantized.notes if work.quantized else ()
    remedy = _remedy(work) if work.checks and work.checks[0].is_damaged else ()
    conversion = Conversion(work.model, work.settings, read, work.original.node_count, work.checks, notes, remedy)
    return Converted(replace(conversion, in_halves=work.in_halves))


def files_read(source: Any, *others: Any) -> tuple[Path, ...]:
    """Those of a conversion's arguments that may name a file."""
    given = source.path if isinstance(source, Location) else None, *others
    return tuple(Path(name) for name in given if isinstance(name, str | os.PathLike))


@dataclass(frozen=True)
class _Work:
    settings: Settings
    source: Source
    model: Model
    """As far as it has come."""
    original: Model
    """As it was before the passes."""
    floats: Model
    """As it was before quantization."""
    samples: Samples | None = None
    """For `original`."""
    other_samples: Mapping[str, Samples] = field(default_factory=dict)
    """For those of its other entry points that have any."""
    transposed: Mapping[str, frozenset[str]] | None = None
    """With --channels-last, the inputs of each entry that it has changed."""
    quantized: quantizer.Result | None = None
    in_blocks: int4.Result | None = None
    """In place of that, for int4-dynamic."""
    checks: Sequence[Check] = ()
    in_halves: Tally | None = None

    def as_floats(self, sample: Sample, entry: str | None = None) -> Sample:
        moved = self.transposed[self.floats.entry(entry).name] if self.transposed else frozenset()
        return {name: x.transpose(0, 2, 3, 1).copy() if name in moved else x for name, x in sample.items()}

    def as_result(self, entry: str, sample: Sample) -> Sample:
        return quantizer.as_inputs(self.floats, self.model, self.as_floats(sample, entry))


def _annotate(work: _Work) -> _Work:
    """Store what the user has said of the model, and drop any plan that it came with."""
    settings = work.settings
    model = with_preprocessing(Annotations(source_shapes=settings.shapes).on(work.model), **settings.preprocessing)
    model = replace(
        model,
        entries=tuple(replace(entry, plan=None) for entry in model.entries),
        profile="",
        arithmetic=Arithmetic.FP32,
        metadata={key: text for key, text in model.metadata.items() if key != halves.FIGURE},
        rounding=settings.rounding or model.rounding,
        labels=model.labels if settings.labels is None else settings.labels,
    )
    check_labels(model)
    verify(model)
    return replace(work, model=model)


def _check_targets_of_cache(work: _Work) -> _Work:
    """Only our own file holds a decoder's cache, and only floats go into it."""
    if work.source.has_cache:
        settings, subject = work.settings, "a language or speech model"
        scheme = settings.quantization.scheme
        require(settings.format is Format.FLATBUF, f"--to {settings.format} cannot hold {subject}; leave out --to")
        if scheme in _STATIC_SCHEMES:
            plain = scheme is Scheme.INT8 and settings.calibration is None and not settings.profile.npu
            require(
                plain, f"{subject} cannot have integer activations throughout; give --quantize int8-dynamic or int4"
            )
    return work


def _is_int4_for_npu(work: _Work) -> bool:
    """An NPU has no floats, so with samples its int4 weights come with int8 activations."""
    settings = work.settings
    has_npu = settings.planned and settings.profile.npu is not None and not work.source.has_cache
    return has_npu and settings.quantization.scheme is Scheme.INT4 and settings.calibration is not None


def _fix_sizes(work: _Work) -> _Work:
    settings, model = work.settings, work.model
    scheme = settings.quantization.scheme
    integers = scheme in _STATIC_SCHEMES or _is_int4_for_npu(work) or Precision.of(model) is Precision.QUANTIZED
    check_sizes_from_data(model, settings.format)
    if settings.format is Format.C:
        model = with_fixed_sizes(model, "--to c")
    elif settings.planned and settings.profile.npu and integers:
        model = with_fixed_sizes(model, f"the NPU of {settings.profile.name}")
    return replace(work, model=model)


def _read_samples(work: _Work) -> _Work:
    settings, model = work.settings, work.model
    data = work.source.calibration if settings.calibration is None else settings.calibration
    if data is None:
        return work

    def with_batch_norms() -> Model:
        return passes.optimize(model, {*settings.disabled_passes, "fold_batch_norm"})

    if isinstance(data, str) and data == "synthetic":
        samples = quantizer.synthesize(with_batch_norms(), settings.progress)
        return replace(work, samples=samples, settings=settings.quantizing(synthetic=True))
    samples, *_ = (found := samples_by_entry(data() if callable(data) else data, model)).values()
    for each in found.values():  # A bad one should stop the work now.
        for _ in settings.progress(each, "Reading the samples", len(each)):
            pass
    if settings.quantization.scheme in _STATIC_SCHEMES:
        samples = quantizer.with_running_inputs(model, samples)
        quantizer.check_samples(with_batch_norms(), samples)
    others = {name: each for name, each in found.items() if name != model.entry().name}
    return replace(work, samples=samples, other_samples=others)


def _bound_sizes(work: _Work) -> _Work:
    """A Core ML package needs a bound for each free size, which should hold the inputs that the user has shown."""
    if work.settings.format is not Format.COREML:
        return work
    from pocketgraph.converter.formats import coreml

    examples = dict(zip(work.model.entry().input_names, work.source.example_inputs or (), strict=False))
    given = (sample for samples in ([examples], work.samples or ()) for sample in samples)
    shapes = ({name: tuple(x.shape) for name, x in sample.items()} for sample in given)
    return replace(work, model=coreml.with_bounded_sizes(work.model, shapes))


def _optimize(work: _Work) -> _Work:
    floats, transposed = naming.with_unique_names(passes.optimize(work.model, work.settings.disabled_passes)), None
    if work.settings.channels_last:
        transposed = {entry.name: passes.channels_first_inputs(entry) for entry in floats.entries}
        floats = passes.channels_last(floats)
    return replace(work, original=work.model, floats=floats, model=floats, transposed=transposed)


def _choose_scheme(work: _Work) -> _Work:
    """The scheme that can be had, now that the model and the samples are known."""
    settings, model, options = work.settings, work.original, work.settings.quantization
    scheme, io_type, npu = options.scheme, options.io_type, settings.profile.npu
    edges = {value.dtype for value in (*model.entry().inputs.values(), *model.entry().outputs.values())}
    if edges == {io_type} and quantizer.is_quantized(model):  # It is as asked, so nothing is to be done.
        io_type = DType.FLOAT32
    if scheme is Scheme.NONE:
        require(io_type is DType.FLOAT32, f"--io-type {io_type} needs --quantize int8")
        require(options.min_sqnr is None, "--min-sqnr is a budget for quantization; add --quantize")
    elif quantizer.is_quantized(model):
        plain = io_type is DType.FLOAT32 and options.min_sqnr is None
        require(plain, "the model is already quantized; --io-type and --min-sqnr need its float source")
        halved = settings.arithmetic is Arithmetic.FP16
        require(not halved, "the model is already quantized; --arithmetic fp16 needs its float source")
        warnings.warn("the model is already quantized, and keeps its scales", Notice, stacklevel=3)
        scheme = Scheme.NONE
    elif scheme is Scheme.INT8 and work.source.has_cache:
        warnings.warn("for a language or speech model, int8 is int8-dynamic", Notice, stacklevel=3)
        scheme = Scheme.INT8_DYNAMIC
    elif _is_int4_for_npu(work):
        scheme, settings = Scheme.INT8, settings.quantizing(integer_weights=DType.INT4)
    elif scheme is Scheme.INT8 and work.samples is None:
        advice = "give --calibration a folder of real samples, or 'synthetic'"
        require(npu is None, f"the NPU of {settings.profile.name} needs integer activations; {advice}")
        require(io_type is DType.FLOAT32, f"--io-type {io_type} needs integer activations; {advice}")
        warnings.warn(f"with no samples, int8 is int8-dynamic; for full-integer, {advice}", Notice, stacklevel=3)
        scheme = Scheme.INT8_DYNAMIC
    elif scheme is Scheme.INT4 and work.source.is_from_hub and settings.format is Format.FLATBUF:
        warnings.warn("for a model of the hub, int4 is int4-dynamic, which multiplies in int8", Notice, stacklevel=3)
        scheme = Scheme.INT4_DYNAMIC
    elif scheme is Scheme.INT4_DYNAMIC:
        require(settings.format.is_ours, f"--to {settings.format} has no int4-dynamic; use --quantize int4")
    integer_only = settings.format is Format.TFLITE or model.rounding is Rounding.FIXED or npu is not None
    is_free = settings.format is Format.FLATBUF and not integer_only
    chosen = settings.quantizing(
        scheme=scheme,
        io_type=io_type,
        float_accumulators=not integer_only,
        float_epilogues=is_free,
        widen=options.widen and is_free and io_type is DType.FLOAT32,
        integer_norms=settings.format is Format.FLATBUF and npu is not None,
    )
    return replace(work, settings=chosen)


def _quantize(work: _Work) -> _Work:
    options, floats = work.settings.quantization, work.floats
    if options.scheme is Scheme.NONE:
        return replace(work, model=naming.with_unique_names(floats))
    quantizer.check_kept(options, work.original, floats)
    globs = *options.keep_float, *work.source.keep_float
    kept = tuple(part for glob in globs for part in naming.covering(glob, floats))
    samples = work.samples and work.samples.map(work.as_floats)
    options = replace(options, keep_float=kept)
    if options.scheme is Scheme.INT4_DYNAMIC:
        blocks = int4.quantize(floats, options, samples, work.settings.progress)
        return replace(work, model=naming.with_unique_names(blocks.model), in_blocks=blocks)
    others = {name: each.map(partial(work.as_floats, entry=name)) for name, each in work.other_samples.items()}
    result = quantizer.quantize(floats, options, samples, work.settings.progress, other_samples=others)
    if samples and not result.budget_met:  # The budget is measured on our kernels, so they may be to blame.
        plain = quantizer.quantize(floats, replace(options, min_sqnr=None, effort=Effort.FAST), samples).model
        kernels = check_kernels(plain, plain.entry(), samples.map(lambda x: quantizer.as_inputs(floats, plain, x)))
        reason = kernel_fault(kernels) if kernels.verdict is Verdict.DIFFERS else f"{'; '.join(result.notes)}; lower it"
        raise BudgetError(f"--min-sqnr {options.min_sqnr:g} cannot be met: {reason}")
    model = result.model
    if model.preprocessing != floats.preprocessing:
        model = Annotations(source_preprocessing=floats.preprocessing).on(model)
    return replace(work, model=naming.with_unique_names(model), quantized=result)


def _give_integer_forms(work: _Work) -> _Work:
    if not (work.settings.planned and work.settings.profile.npu):
        return work
    from pocketgraph.converter.partition.embedding_forms import with_embedding_forms
    from pocketgraph.converter.partition.integer_forms import with_integer_forms

    model = work.model
    if work.quantized:  # A model that came quantized keeps its floats.
        globs = *work.settings.quantization.keep_float, *work.source.keep_float
        model = with_embedding_forms(model, [part for glob in globs for part in naming.covering(glob, model)])
    return replace(work, model=naming.with_unique_names(with_integer_forms(model)))


def _place(work: _Work) -> _Work:
    if not work.settings.planned:
        return work
    from pocketgraph.converter import partition

    pins = [(part, delegate) for glob, delegate in work.settings.pins for part in naming.covering(glob, work.model)]
    return replace(work, model=partition.place(work.model, work.settings.profile, pins))


def _check(work: _Work) -> _Work:
    options, quantized = work.settings.quantization, work.quantized or work.in_blocks
    verify(work.model)

    def explain_loss(trial: Trial) -> str | None:
        if work.in_blocks is not None:
            return work.in_blocks.advice
        if trial is not first:
            return "calibrate on samples like those too, narrow --input-shape, or try --keep-float"
        return None if options.min_sqnr is not None else _advice(work, trial)

    versions = Versions(work.source, work.original, work.model, work.as_result, explain_loss if quantized else None)
    if options.scheme is Scheme.INT8:
        versions = replace(versions, least=_USABLE_DB)
    try:
        held_out = quantized.held_out if quantized else ()
        first = main_trial(work.original, work.source.example_inputs, work.samples, held_out, options.synthetic)
        checks = check_conversion(versions, first, work.settings.progress, work.other_samples)
    except Error as error:
        if work.samples is not None or isinstance(error, Mismatch):
            raise
        warnings.warn(f"the result was not checked, for want of --calibration samples: {error}", Notice, stacklevel=3)
        return work
    return replace(work, checks=checks)


def _remedy(work: _Work) -> tuple[str, ...]:
    can_measure = work.quantized and len(work.samples or ()) > 1 and work.settings.quantization.min_sqnr is None
    return ("--min-sqnr", str(_USABLE_DB)) if can_measure else ()


def _advice(work: _Work, trial: Trial) -> str:
    assert work.quantized is not None
    advice = f"try {' '.join(_remedy(work)) or '--calibration with real samples'} or --keep-float"
    try:
        worst = work.quantized.worst_layers(trial.samples.map(work.as_floats))[:3]
        worst = [layer for layer in worst if layer.share > worst[0].share * _NOTABLE_SHARE]
    except Error:
        worst = []
    return f"most noise enters at {', '.join(quoted(layer.name) for layer in worst)}; {advice}" if worst else advice


def _store_figures(work: _Work) -> _Work:
    """What quantization has cost, for `inspect`. It changes nothing but the metadata."""
    if not (work.quantized or (work.in_blocks and work.in_blocks.advice)) or not work.checks:
        return work
    trial, sqnr = work.checks[0].trial, work.checks[0].accuracy.sqnr
    traced = work.settings.format is Format.FLATBUF and work.quantized
    shares = traced and traced.noise_shares(trial.samples.map(work.as_floats))
    figures = {
        "sqnr_db": "" if sqnr is None else f"{sqnr:.1f}",
        "checked_on": trial.description,
        "caveat": trial.caveat,
        "noise_by_layer": json.dumps(shares) if shares else "",
    }
    metadata = {key: text for key, text in work.model.metadata.items() if key not in figures}
    metadata |= {key: text for key, text in figures.items() if text}
    return replace(work, model=replace(work.model, metadata=metadata))


def _allow_halves(work: _Work) -> _Work:
    """It comes after the checks, which are for float32 arithmetic on any machine, and has its own."""
    if halves.chosen(work.settings, work.source.model) is Arithmetic.FP32:
        return work
    losses = [halves.measure(work.original, work.model, work.as_result, check, work.settings) for check in work.checks]
    loss = losses[0] if losses else None
    figure = {halves.FIGURE: f"{loss.sqnr:.1f}"} if loss and loss.sqnr is not None else {}
    model = replace(work.model, arithmetic=Arithmetic.FP16, metadata={**work.model.metadata, **figure})
    return replace(work, model=model, in_halves=loss)


_STAGES: Sequence[Callable[[_Work], _Work]] = (
    _check_targets_of_cache,
    _annotate,
    _fix_sizes,
    _read_samples,
    _bound_sizes,
    _optimize,
    _choose_scheme,
    _quantize,
    _give_integer_forms,
    _place,
    # A stage that changes what runs goes above this line, so that the checks see its work.
    _check,
    _store_figures,
    _allow_halves,
)
