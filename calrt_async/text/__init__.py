"""Generating text: from a prompt to tokens, through steps of a decoder, and back to text."""
