"""The same program as `widebeam-serve`. Run it with --help."""

from engine.cli.serve import main

if __name__ == "__main__":
    main()
