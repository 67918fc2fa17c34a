from .agent.agent import run_agent as run_agent
from .settings import AgentSettings as AgentSettings
from .settings import Hardware as Hardware
