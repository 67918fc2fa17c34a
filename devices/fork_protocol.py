"""The messages between an agent and its fork server. Each is one integer.

| the agent sends                | the fork server                  | and answers with     |
| FORK, with a socket attached   | forks a worker that serves it    | the new process id   |
| the process id of a worker     | kills that worker                | its wait status      |
| PING                           | shows that it is not frozen      | PING                 |
"""

import struct

MESSAGE = struct.Struct("=i")
FORK, PING = 0, -1
