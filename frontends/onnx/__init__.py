"""The ONNX importer. `importer.py` is its entry; this file imports nothing, since onnx is slow to load."""
