import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from . import sdk


def start_capture_process():
    """Yield a function that runs calls in a subprocess: OpenTelemetry cannot be reconfigured."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), sdk.configure_sdk) as pool:
        yield lambda *arguments: pool.submit(sdk.capture_telemetry, *arguments).result()


capture_telemetry = pytest.fixture(start_capture_process, scope="package", name="capture_telemetry")
capture_in_second_process = pytest.fixture(
    start_capture_process, scope="package", name="capture_in_second_process"
)
