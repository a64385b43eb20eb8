"""An oracle as a service: its gRPC methods, who may call them, and the server around them."""
