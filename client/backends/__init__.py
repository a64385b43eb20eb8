"""How a query reaches a server: an oracle, a private model, or an Open Inference server."""
