"""The CUDA C++ of the kernels. Beside each .cu file, a .py file of the same name holds its record."""
