"""Libraries that the benchmarks compare against, and that may need an older Python. None of this imports widebeam."""
