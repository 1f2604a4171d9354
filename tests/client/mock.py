"""A server that says what a test tells it to, over a real socket."""

import http
import threading

import numpy as np
from websockets.sync.server import serve

from baton_client import Predictor, Schedule
from baton_client.wire import pack, unpack
from baton_service.demo import PREDICTOR
from tests.samples import eventually, spec

PREDICTING = Predictor(PREDICTOR)


def chunk(call_id, value, steps=16):
    return {"id": call_id, "actions": np.full((steps, 4), value, np.float32)}


class Server:
    """Each call gets the next of `script`, a function from its id to the replies, or else a chunk of `usual`."""

    def __init__(self):
        self.script, self.usual, self.sockets, self.calls, self.reports = [], 0.5, [], [], []
        self.assignment, self.bundles, self.downloads = {}, {}, 0
        self.schedule = Schedule().model_dump() | {"added_later": 1}
        self.policy = spec(fingerprint=PREDICTING.manifest.policy_fingerprint, action_type="delta").model_dump()
        self.policy["added_later"] = 1
        self.listener = serve(self._converse, "127.0.0.1", 0, subprotocols=["baton.v1"], process_request=self._get)
        self.url = f"ws://127.0.0.1:{self.listener.socket.getsockname()[1]}"
        threading.Thread(target=self.listener.serve_forever, daemon=True).start()

    def _get(self, socket, request):
        if not request.path.startswith("/v1/predictors/"):
            return None
        response = socket.respond(http.HTTPStatus.OK, "")
        response.body = self.bundles[request.path.rpartition("/")[2]]
        del response.headers["Content-Length"]
        self.downloads += 1
        return response

    def _converse(self, socket):
        self.sockets.append(socket)
        socket.send(pack({"policy": self.policy, "schedule": self.schedule, "predictors": self.assignment}))
        for message in map(unpack, socket):
            if "report" in message:
                self.reports.append(message["report"])
                continue
            self.calls.append(message)
            answer = self.script.pop(0) if self.script else lambda call: [chunk(call, self.usual)]
            for reply in answer(message["baton"]["id"]):
                socket.send(pack(reply))

    def assign(self, robot, **assignment):
        self.assignment = assignment
        self.sockets[0].send(pack({"predictors": assignment}))
        eventually(lambda: robot._rig.remote.link.connection.assignment.model_dump(exclude_none=True) == assignment)

    def drop(self, robot):
        connection = robot._rig.remote.link.connection
        self.sockets[-1].close()
        eventually(lambda: connection.ended)
