"""Once for a set of input shapes: turns a stage into a table of kernel steps."""
