"""A relay on loopback that stands for a slow link with deep buffers."""

import socket
import threading
import time
from contextlib import suppress


class SlowLink:
    """Passes bytes to a port and back at a given rate each way. After `cut`, they vanish with no error."""

    def __init__(self, address, bits_a_second):
        host, _, port = address.rpartition(":")
        self._far, self._rate, self._is_cut = (host, int(port)), bits_a_second / 8, False
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self._sockets[0].getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def cut(self):
        self._is_cut = True

    def _accept(self):
        with suppress(OSError):
            while True:
                pair = self._sockets[0].accept()[0], socket.create_connection(self._far)
                self._sockets += pair
                for ends in (pair, pair[::-1]):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, destination):
        free_at = 0.0
        with suppress(OSError):
            while (data := source.recv(8192)) and not self._is_cut:
                free_at = max(free_at, time.monotonic() - 0.1) + len(data) / self._rate
                time.sleep(max(0, free_at - time.monotonic()))
                destination.sendall(data)
            if not self._is_cut:
                destination.shutdown(socket.SHUT_WR)
