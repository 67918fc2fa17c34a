"""The names that release 0.1 gave to classes of this package that have since been renamed."""

from .measurement import DeviceFailure

Failure = DeviceFailure
