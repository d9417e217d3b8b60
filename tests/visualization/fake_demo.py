"""Runs `ovsgg` with a fake predictor that logs each call, and with outbound connections blocked."""

import sys
import time
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ovsgg_jax
from ovsgg_jax import InputError, Node, Relation
from ovsgg_jax.cli import main


class FakePredictor:
    """Predicts three objects, named after the first requested class, the model and the image's checksum.

    The predicates "invalid ...", "slow" and "empty" and the objects "duplicates" and "crowd" trigger other
    behaviors.
    """

    def __init__(self, model_path):
        self._model_name = Path(model_path).name

    def is_novel(self, name):
        return False

    def predict_many(
        self, images, objects, predicates, top_k=20, min_score=None, distinct=False, on_empty=None
    ):
        print("predicted", file=sys.stderr, flush=True)
        ((empty_graph, image),) = images
        object_name, predicate = (objects or ["cup"])[0], (predicates or ["on"])[0]
        if predicate.startswith("invalid"):
            raise InputError(f"{predicate} is too long")
        if predicate == "slow":
            time.sleep(3)
            print("finished", file=sys.stderr, flush=True)
        if predicate == "empty":
            # Importing EmptyGraphExplanation would import JAX, which slows down the server's startup.
            on_empty(SimpleNamespace(cause="The best relation scores 0.2", min_score=0.2))
            yield empty_graph
            return
        if object_name == "duplicates":
            nodes = tuple(Node("person", (index, index, 9, 9), 0.2) for index in range(3))
            relations = Relation(1, "on", 2, 0.6), Relation(0, "on", 1, 0.3)
        elif object_name == "crowd":
            nodes = tuple(Node("person", (15 * index, 50, 15 * index + 90, 300), 0.9) for index in range(31))
            relations = tuple(Relation(index, predicate, index + 1, 0.9 - index / 40) for index in range(30))
        else:
            names = object_name, self._model_name, compute_image_checksum(image)
            nodes = tuple(
                Node(name, (index, index, 9, 9), 0.9 - index / 4) for index, name in enumerate(names)
            )
            relations = Relation(0, predicate, 1, 0.6), Relation(2, predicate, 1, min_score or 0.3)
        yield replace(empty_graph, objects=nodes, relations=relations[:top_k])


def compute_image_checksum(image):
    return f"{zlib.crc32(image.tobytes()):08x}"


def block_connections(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"):
        print(f"connection: {arguments}", file=sys.stderr, flush=True)
        raise PermissionError(event)


if __name__ == "__main__":
    sys.addaudithook(block_connections)
    ovsgg_jax.load = FakePredictor
    sys.exit(main())
