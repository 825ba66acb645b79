"""`python -m pocketgraph`."""

from pocketgraph.tools.cli import main

raise SystemExit(main())
