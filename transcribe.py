"""The same program as `widebeam-transcribe`. Run it with --help."""

from engine.cli.transcribe import main

if __name__ == "__main__":
    main()
