"""Tracing noise to layers, and raising those layers to meet a budget."""

import json

import numpy as np
import pytest

import pocketgraph as pg
from pocketgraph.converter.options import QuantizeOptions, Scheme, silent
from pocketgraph.converter.quantize import calibration, quantize
from pocketgraph.converter.quantize.lowering import lower
from pocketgraph.converter.quantize.preparation import Job, prepare
from pocketgraph.converter.quantize.sensitivity import attribute
from pocketgraph.schema.errors import BudgetError
from tests.converter.quantize import networks
from tests.converter.quantize.networks import fidelity, fragile, named, noise


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int4"])
def test_the_traced_noise_adds_up_to_the_measured_noise(scheme):
    model = networks.inverted_residual()
    samples = noise(model)
    prepared, recipe = prepare(model, Job(QuantizeOptions(Scheme(scheme)), samples, silent))
    traced = -10 * np.log10(sum(attribute(prepared, recipe, samples, silent).values()))
    assert traced == pytest.approx(fidelity(prepared, lower(prepared, recipe), samples[::3]), abs=1.5)


@pytest.mark.parametrize("classify", [False, True])
def test_damage_is_a_warning_that_names_the_layer_and_the_flag(classify):
    model = fragile(classify=classify)
    with pytest.warns(pg.Notice, match='most noise enters at "(uneven|swish)".*--min-sqnr'):
        converted = pg.convert(model, quantize="int8", calibration=noise(model), no_widen=True)
    shares = json.loads(converted._model.metadata["noise_by_layer"])
    assert shares["uneven"] + shares["swish"] > 0.9


def test_a_budget_raises_only_what_it_must_and_holds_on_unseen_samples():
    model = fragile()
    converted = pg.convert(model, quantize="int8", calibration=noise(model), min_sqnr=27)
    assert fidelity(model, converted._model) > 27
    inputs = {name: named(converted._model, name).inputs[0].dtype for name in ("first", "second", "depthwise", "last")}
    assert inputs == {"first": "int8", "second": "int8", "depthwise": "int16", "last": "int8"}
    assert any('int16: "depthwise"' in note for note in converted._conversion.notes)


def test_a_budget_that_is_already_met_raises_nothing():
    model = networks.residual_network()
    converted = pg.convert(model, quantize="int8", calibration=noise(model), min_sqnr=20)
    assert {node.output.dtype for node in converted._model.graph.nodes[:-1]} == {"int8"}


@pytest.mark.parametrize(("scheme", "budget"), [("int4", 34), ("int8-dynamic", 47), ("int8", 45), ("int16x8", 49)])
def test_a_budget_serves_every_scheme(scheme, budget):
    model, unseen = networks.transformer(), networks.sentences(8, seed=2)
    assert fidelity(model, networks.quantized(model, scheme, networks.sentences()), unseen) < budget
    result = pg.convert(model, quantize=scheme, calibration=networks.sentences(), min_sqnr=budget)._model
    assert fidelity(model, result, unseen) > budget - 0.5


def test_the_budgets_samples_are_kept_out_of_calibration(monkeypatch):
    model, calibrated = networks.residual_network(), []
    samples, observe = noise(model, 12), calibration.observe

    def spy(model, values, layers, samples, *rest):
        calibrated.extend(samples)
        return observe(model, values, layers, samples, *rest)

    monkeypatch.setattr(calibration, "observe", spy)
    result = quantize(model, QuantizeOptions(Scheme.INT8, min_sqnr=20), samples)
    unseen = [sample for sample in samples if not any(sample["x"] is other["x"] for other in calibrated)]
    mean = np.mean([fidelity(model, result.model, [sample]) for sample in unseen])
    assert result.notes[-1].startswith(f"{mean:.1f} dB meets")
    assert len(unseen) == len(result.held_out) == 3


def test_a_budget_that_only_float_meets_is_not_met():
    model = networks.residual_network()
    with pytest.raises(BudgetError, match="--min-sqnr 100 cannot be met"):
        pg.convert(model, quantize="int8", calibration=noise(model), min_sqnr=100)
    with pytest.raises(pg.Error, match="give --calibration"):
        pg.convert(model, quantize="int4", min_sqnr=20)
