"""What any compiled CPU operation is made of. Nothing here knows about matrix products.

values, function   Write a kernel in Python, as LLVM instructions.
records            Name its parameters, and the tables of settings that it reads.
tasks, threads     Share its tasks between threads: our own, or through `openmp` torch's.
target, compiler   Turn it into machine code for this processor, through the disk cache.
codes, rounding, copying, control   Pieces for kernels: formats, roundings, strided copies, the floating-point mode.
"""
