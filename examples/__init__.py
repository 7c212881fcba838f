"""Programs that use widebeam. Run each as `python -m examples.NAME`."""
