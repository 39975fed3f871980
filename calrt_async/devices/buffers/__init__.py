"""Inputs and outputs that stay in device memory."""
