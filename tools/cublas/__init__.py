"""What the tools for cuBLAS share: the covered models, the lines to record, and random calls."""
