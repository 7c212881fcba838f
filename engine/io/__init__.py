"""Reading text files and tables, and writing outputs atomically."""
