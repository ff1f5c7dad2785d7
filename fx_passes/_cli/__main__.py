"""What `python -m tensorlike` runs."""

import sys

from fx_passes._cli import main

if __name__ == "__main__":
    sys.exit(main())
