"""`python -m tensorlike` is the `tensorlike` command. Model code never imports this file."""

import runpy

if __name__ == "__main__":
    runpy.run_module("fx_passes._cli", run_name="__main__")
