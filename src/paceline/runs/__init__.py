"""The run folder: checkpoints, metrics, ONNX export and the report."""
