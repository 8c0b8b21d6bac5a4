"""One module for each contestant, imported only by the Python that has its library.

Each has `train(workload, stopwatch, **setting)`. It calls `stopwatch.lap` at the end of every update, and
returns once `stopwatch.done`.
"""
