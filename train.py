"""The same program as `widebeam-train`. Run it with --help."""

from engine.cli.train import main

if __name__ == "__main__":
    main()
