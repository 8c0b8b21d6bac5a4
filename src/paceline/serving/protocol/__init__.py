"""The messages, errors and routes that server and clients share, and their encodings."""
