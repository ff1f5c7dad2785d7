"""`python -m tensorlike` is the `tensorlike` command. Model code never imports this file."""

import importlib
import sys

if __name__ == "__main__":
    sys.exit(importlib.import_module("fx_passes._cli").main())
