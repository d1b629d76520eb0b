"""What every backend asks of the process: the cache, whole-file writes, cores and the floating-point mode."""
