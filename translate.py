"""The same program as `widebeam-translate`. Run it with --help."""

from engine.cli.translate import main

if __name__ == "__main__":
    main()
