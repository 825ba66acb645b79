"""Every kernel set against the reference, on random graphs: integers bit for bit, whatever the threads and the cache.

POCKETGRAPH_TEST_SEEDS sets how many graphs each recipe makes.
"""

import os

import pytest

from pocketgraph.delegates.cpu import CpuDelegate, usable_kernel_sets
from pocketgraph.runtime.conformance import Verdict, check, check_case
from pocketgraph.runtime.conformance.cases import make_case
from pocketgraph.runtime.delegate import Options
from tests.delegates.cpu.fenced import run_fenced
from tests.delegates.cpu.recipes import RECIPES

SEEDS = int(os.environ.get("POCKETGRAPH_TEST_SEEDS", 33))

INEXACT = ["div", "floor_div", "trunc_div", "mod", "fmod", "pow", "atan2"]
INEXACT += [f"resize cubic {mode}" for mode in ("half_pixel", "asymmetric", "align_corners")]
NOT_IN_INT16 = ["resize linear of one image"]
NOT_IN_INT16 += [f"resize linear {mode}" for mode in ("half_pixel", "asymmetric", "align_corners")]
DECLINED = {f"{storage}/{name}" for storage in ("int8", "uint8", "int16x8") for name in INEXACT}
DECLINED |= {f"int16x8/{name}" for name in NOT_IN_INT16}


def delegate_for(kernel_set, seed=0):
    """Tiny caches and a low bar for sharing give small tensors the strips, chunks and tasks of large ones."""
    delegate = CpuDelegate(Options(threads=(1, 2, 3, 1, 5)[seed // 2 % 5]))
    cache_bytes = (512 << 10, 8 << 10, 48 << 10, 2 << 20)[seed // 3 % 4]
    shares = delegate.target.threads + (0, 0, 4)[seed % 3] * (delegate.target.threads > 1)  # As on unequal cores.
    settings = {"kernel_set": kernel_set, "cache_bytes": cache_bytes, "shared_cycles": 100, "shares": shares}
    delegate.target = delegate.target._replace(**settings)
    return delegate


def failures_of(recipe, kernel_sets, seeds=SEEDS):
    for seed in range(seeds):
        storage = RECIPES[recipe][seed % len(RECIPES[recipe])]
        case = make_case(storage, recipe, seed)
        for name in kernel_sets:
            result = check_case(delegate_for(name, seed), "", case)
            if result.verdict is not Verdict.PASSED:
                yield f"{name}, {storage}, seed {seed}: {result.verdict}: {result.detail}\n{case.graph}"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
def test_random_graphs_equal_the_reference(recipe):
    assert not (failures := list(failures_of(recipe, usable_kernel_sets()))), "\n".join(failures)


def check_fences(kernel_set, seeds):
    for recipe, storages in RECIPES.items():
        for seed in range(100, 100 + seeds):
            case = make_case(storages[seed % len(storages)], recipe, seed)
            delegate = delegate_for(kernel_set, seed)
            before, after = (run_fenced(delegate, case, at_end) for at_end in (False, True))
            assert before == after != [], f"{recipe.__name__}, seed {seed}"


@pytest.mark.parametrize("kernel_set", usable_kernel_sets())
def test_no_kernel_reaches_outside_its_buffers(kernel_set):
    check_fences(kernel_set, SEEDS // 3)


def check_conformance(kernel_set, patterns):
    results = list(check(delegate_for(kernel_set), patterns))
    assert results
    for result in results:
        assert result.verdict is (Verdict.DECLINED if result.case in DECLINED else Verdict.PASSED), result


@pytest.mark.parametrize("kernel_set", usable_kernel_sets())
def test_conformance(kernel_set):
    check_conformance(kernel_set, ["*"])
