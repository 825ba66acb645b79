"""PyTorch's own operator samples (its OpInfo database) through the importer and the passes.

An op's samples are joined in one module, which must give PyTorch's results or be refused with `pg.Error`.
The exit status is 1 if any op is wrong or crashes. The database needs the package expecttest.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import pocketgraph as pg
from pocketgraph.converter import passes
from pocketgraph.converter.formats import pytorch
from tests.support import run_reference

VERDICTS = "right", "refused", "wrong", "crashed"
OUT_OF_SCOPE = re.compile(
    r"^(_|jiterator|masked\.|sparse|special\.|linalg\.(?!vector_norm|norm|cross|vecdot))|empty|as_strided|resize|^b?float16|^half"
)
"""Private and prototype functions, special functions, matrix factorizations, those that expose memory, and the
casts to half precision, which the importer leaves in float32."""


class Samples(torch.nn.Module):
    def __init__(self, function, calls):
        super().__init__()
        self.function = function
        self.leaves, self.structure = pytree.tree_flatten(calls)
        self.inputs = [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def forward(self, *inputs):
        given = iter(inputs)
        calls = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in self.leaves], self.structure)
        results = pytree.tree_leaves([self.function(*args, **kwargs) for args, kwargs in calls])
        return [torch.view_as_real(x.resolve_conj()) if torch.is_tensor(x) and x.is_complex() else x for x in results]


def calls_of(op, dtype: torch.dtype, count: int) -> list:
    """Samples from all over the op's list, without those on empty tensors."""
    torch.manual_seed(0)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in op.sample_inputs("cpu", dtype)]
    calls = [call for call in calls if all(x.numel() for x in pytree.tree_leaves(call) if torch.is_tensor(x))]
    return [calls[i] for i in np.unique(np.linspace(0, len(calls) - 1, count).astype(int))] if calls else []


def judge(module: Samples) -> tuple[str, str]:
    expected = [torch.as_tensor(x) for x in module(*(x.clone() for x in module.inputs)) if x is not None]
    try:
        model = passes.optimize(pytorch.from_module(module, module.inputs))
        found = run_reference(model, *(x.detach().numpy() for x in module.inputs))
    except pg.Error as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    for i, (a, b) in enumerate(zip(expected, found, strict=True)):
        a = (a.float() if a.dtype in (torch.float16, torch.bfloat16) else a).detach().numpy()
        scale = np.abs(a[np.isfinite(a)].astype(np.float64)).max(initial=1) if a.dtype.kind == "f" else 0
        if (a.shape, a.dtype) != (b.shape, b.dtype) or not np.allclose(a, b, 0, 1e-4 * scale, equal_nan=True):
            return "wrong", f"result {i} is {b.dtype}{b.shape} {b.ravel()[:6]}, not {a.dtype}{a.shape} {a.ravel()[:6]}"
    return "right", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over the ops' names")
    parser.add_argument("--dtype", default="float32", help="such as int64 or bool")
    parser.add_argument("--samples", type=int, default=6, help="for each op")
    parser.add_argument("--verbose", action="store_true", help="list the refusals too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    dtype, counts = getattr(torch, arguments.dtype), Counter()
    for op in op_db:
        if re.search(arguments.pattern, op.name) and not OUT_OF_SCOPE.search(op.name):
            calls = calls_of(op, dtype, arguments.samples) if dtype in op.supported_dtypes("cpu") else []
            if calls:
                verdict, reason = judge(Samples(op.op, calls))
                counts[verdict] += 1
                if verdict in VERDICTS[1 if arguments.verbose else 2 :]:
                    print(f"{op.full_name}: {verdict}: {reason}", file=sys.stderr)
    print(f"| ops | {' | '.join(VERDICTS)} |\n" + "|---" * (1 + len(VERDICTS)) + "|")
    print(f"| {counts.total()} | {' | '.join(str(counts[verdict]) for verdict in VERDICTS)} |")
    return int(bool(counts["wrong"] or counts["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
