"""`python -m depthjax` is the `depthjax` command."""

import sys

from depthjax.cli import main

sys.exit(main())
