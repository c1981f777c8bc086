import gc
import weakref
from contextlib import closing

from support.cli import wait_until
from support.scripted_server import start_scripted_server

from stallscope.harness.targets.server.address import parse_address
from stallscope.harness.targets.server.connection import Connection


def test_a_response_is_freed_without_a_garbage_collection():
    with (
        start_scripted_server(pages={"/metrics": "a 1"}) as server,
        closing(Connection(parse_address(server.url))) as connection,
    ):
        gc.disable()
        try:
            response = connection.get("/metrics")
            assert response.text == "a 1"
            reference = weakref.ref(response)
            del response
            wait_until(lambda: reference() is None, 5)
        finally:
            gc.enable()
