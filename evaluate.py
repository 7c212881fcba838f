"""The same program as `widebeam-evaluate`. Run it with --help."""

from engine.cli.evaluate import main

if __name__ == "__main__":
    main()
