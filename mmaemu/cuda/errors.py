"""What can go wrong on the way to a GPU."""


class CudaError(RuntimeError):
    """The CUDA backend cannot run here; the message names the cause and the remedy."""


class OutOfMemoryError(CudaError, MemoryError):
    """The device has too little free memory for this call."""


class SelfTestError(CudaError):
    """A kernel gave other bits than the reference on this device, so it will not be used."""


class NoCompilerError(CudaError):
    """A kernel is not among the prebuilt ones, and no NVRTC here can build it for this card and driver."""
