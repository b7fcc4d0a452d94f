"""The error for every fault of a driver or device."""


class DeviceError(RuntimeError):
    """No OpenCL device can do what was asked. The message says why, and how to mend it."""
