"""Text models: from text to tokens, and through a decoder to text or an encoder to a vector."""
