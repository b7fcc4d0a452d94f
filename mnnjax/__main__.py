"""`python -m mnnjax` is the `mnnjax` command."""

import sys

from mnnjax._cli.main import main

sys.exit(main())
