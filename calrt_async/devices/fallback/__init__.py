"""Running on the host the nodes that a device refuses."""
