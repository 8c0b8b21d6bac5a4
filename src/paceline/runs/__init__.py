"""The run folder: its files, and the reader and the writer of their format."""
