# Every name here is a promise for good. Write each as `from .module import name as name`.

from .runtime.errors import ArgumentError as ArgumentError
from .runtime.errors import AuthError as AuthError
from .runtime.errors import BuildError as BuildError
from .runtime.errors import DefinitionError as DefinitionError
from .runtime.errors import DeviceLostError as DeviceLostError
from .runtime.errors import Error as Error
from .runtime.errors import KernelError as KernelError
from .runtime.errors import LeaseError as LeaseError
from .runtime.errors import ScheduleError as ScheduleError
from .runtime.errors import TargetError as TargetError
