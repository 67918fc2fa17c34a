from .server import serve as serve
from .settings import TrackerSettings as TrackerSettings
