"""Learning on this machine by backpropagation, as both teachers and students need it. Nothing here asks an oracle."""
