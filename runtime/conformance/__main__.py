"""`python -m pocketgraph.runtime.conformance`."""

import sys

from pocketgraph.runtime.conformance import main

sys.exit(main(sys.argv[1:]))
