"""From an ONNX file as people export it to a graph that the engines can run: one pass for each rewrite."""
