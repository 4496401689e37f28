"""Products and row look-ups, on float or quantized weights."""
