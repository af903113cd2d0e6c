"""`python -m torchtrace SCRIPT [ARGS]`: runs a script under capture, and reports on it."""

import sys

from torchtrace._report.command import main

if __name__ == "__main__":
    sys.exit(main())
