"""The commands. Nothing outside this package knows Hydra."""

import os

# By default, torch's idle OpenMP threads spin for milliseconds at each barrier. Beside other busy processes, that makes
# every operation wait for a time slice. 1,000 spins last under 50 µs, which covers most gaps between operations.
# Unlike a lower thread count, this changes no result. OpenMP reads it when torch is imported, so it must be set here.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
