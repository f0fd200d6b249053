"""A TCP relay on loopback: a load balancer for the web processes, and a cable that can be cut."""

import contextlib
import random
import socket
import threading

from tests.harness.processes import free_port


class Relay:
    def __init__(self, ports):
        self.ports, self.port, self.cut = list(ports), free_port(), False
        self.url = f"http://127.0.0.1:{self.port}"
        self.listener = socket.create_server(("127.0.0.1", self.port))
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.serve, args=[self.listener.accept()[0]], daemon=True).start()

    def serve(self, client):
        with client:
            for port in [] if self.cut else random.sample(self.ports, len(self.ports)):
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
                    answers = threading.Thread(target=self.copy, args=[server, client], daemon=True)
                    answers.start()
                    self.copy(client, server)
                    answers.join()
                    return

    def copy(self, source, sink):
        """While cut, whatever is on its way is lost: a request, or the answer to one that was carried out."""
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(65536)) and not self.cut:
                sink.sendall(data)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
