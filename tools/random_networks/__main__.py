"""Repeats what `pocketgraph devices --check` found: `python -m pocketgraph.tools.random_networks DELEGATE NETWORK`."""

import sys

from pocketgraph.runtime.conformance import Verdict
from pocketgraph.tools.random_networks.network import from_json
from pocketgraph.tools.random_networks.trial import Trial, judge, on_delegate

if len(sys.argv) != 3:
    sys.exit(__doc__)
trial = Trial(from_json(sys.argv[2]))
result = judge(trial, on_delegate(sys.argv[1]))
print(trial.model.graph)
print(result.verdict, result.detail)
sys.exit(result.verdict is Verdict.FAILED)
