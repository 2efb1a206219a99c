"""What kernels run on: the device, tensor layouts, the launcher and the interpreter."""
