"""A trained model as an ONNX graph, with the spec of its inputs."""
