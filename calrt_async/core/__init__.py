"""The vocabulary that every layer shares: tensors, graphs, limits and checks of arguments."""
