"""The contract between oracle and client: messages, the tensor codec and the error reasons."""
