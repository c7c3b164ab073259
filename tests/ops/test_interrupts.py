"""Signal handlers run during a long CPU recurrence, which stops if one of them raises."""

import faulthandler
import gc
import signal
import threading
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

import gcnkern

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(gcnkern.backend() == "torch", reason="needs the native kernels"),
]

NODES = 20_000
ENDLESS = 10_000_000  # terms that would take hours


class Stop(BaseException):
    pass


@pytest.fixture(scope="module")
def operator():
    ring = torch.stack([torch.arange(NODES), torch.arange(NODES).roll(1)])
    graph = gcnkern.Graph.from_edge_index(torch.cat([ring, ring.flip(0)], 1))
    return gcnkern.scaled_laplacian(graph.to(torch.float64))


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@contextmanager
def during_the_native_call(action):
    """Calls `action` from the third handler that finds Python at one instruction of one frame."""
    visits = Counter()

    def handler(_, frame):
        visits[frame, frame.f_lasti] += 1
        if visits[frame, frame.f_lasti] == 3:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            action()

    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.01, 0.01)
    faulthandler.dump_traceback_later(120, exit=True, file=2)  # nothing else would end a deaf call
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def stop():
    raise Stop("from the handler")


# Threads share the rows of one signal, or take a signal each, or narrow signals are folded.
SHAPES = [(NODES, 64), (2, NODES, 64), (9, NODES, 64), (16, NODES, 1)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_handlers_exception_ends_the_call(operator, shape):
    x, coefficients, results = torch.randn(shape), torch.ones(ENDLESS), []
    expected = gcnkern.chebyshev_filter(operator, x, coefficients[:3])
    with pytest.raises(Stop, match="from the handler") as caught, during_the_native_call(stop):
        results.append(gcnkern.chebyshev_filter(operator, x, coefficients))
    assert not results
    assert caught.value.__context__ is None
    assert torch.equal(gcnkern.chebyshev_filter(operator, x, coefficients[:3]), expected)


def test_ctrl_c(operator):
    x, coefficients = torch.randn(NODES, 64, requires_grad=True), torch.ones(ENDLESS)
    press = during_the_native_call(lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt), press:
        gcnkern.chebyshev_filter(operator, x, coefficients)


@pytest.mark.parametrize("learns", [False, True])
def test_backward_stops_and_leaves_no_gradient(operator, learns):
    x = torch.randn(NODES, 64, requires_grad=True)
    with pytest.raises(Stop):
        for power in range(7, 20):
            coefficients = torch.ones(2**power, requires_grad=learns)
            x.grad, y = None, gcnkern.chebyshev_filter(operator, x, coefficients)
            with during_the_native_call(stop):
                y.backward(y.detach())
    assert x.grad is None and coefficients.grad is None


def test_no_finaliser_swallows_the_exception(operator):
    def stop_and_collect_at_once():
        gc.set_threshold(1)
        gc.callbacks.append(lambda *_: [[] for _ in range(3)])
        stop()

    threshold, callbacks = gc.get_threshold(), gc.callbacks.copy()
    x, coefficients = torch.randn(NODES, 64), torch.ones(ENDLESS)
    try:
        with pytest.raises(Stop), during_the_native_call(stop_and_collect_at_once):
            gcnkern.chebyshev_filter(operator, x, coefficients)
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks[:] = callbacks


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_handler_that_returns_leaves_the_result_right(operator, shape):
    # On a ring, cos(angle * node) is an eigenvector, on which T_k is cos(k * (pi - angle)).
    angle = 2 * torch.pi * 1234 / NODES
    wave = torch.cos(angle * torch.arange(NODES, dtype=torch.float64))
    x = wave[:, None] * torch.randn(*shape[:-2], 1, shape[-1], dtype=torch.float64)
    flags, terms = [], 8
    while not flags:
        terms *= 2
        assert terms < 2**16
        coefficients = torch.randn(terms, dtype=torch.float64)
        with during_the_native_call(lambda: flags.append(gcnkern.spmm(operator, x))):
            found = gcnkern.chebyshev_filter(operator, x, coefficients)
    gain = coefficients @ torch.cos(torch.arange(terms, dtype=torch.float64) * (torch.pi - angle))
    torch.testing.assert_close(found, gain * x, rtol=0, atol=1e-9 * terms)


def test_short_signals_are_taken_in_rounds_that_each_keep_their_bits(operator):
    x, coefficients = torch.randn(21, NODES, 16), torch.randn(40)
    alone = [gcnkern.chebyshev_filter(operator, one, coefficients) for one in x]
    assert torch.equal(gcnkern.chebyshev_filter(operator, x, coefficients), torch.stack(alone))


def test_a_call_on_another_thread_is_not_stopped(operator):
    x, coefficients, results = torch.randn(NODES, 64), torch.randn(1000), []
    finished = threading.Event()

    def work():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        results.append(gcnkern.chebyshev_filter(operator, x, coefficients))
        finished.set()

    before = signal.signal(signal.SIGUSR1, lambda *_: stop())
    try:
        with pytest.raises(Stop):
            threading.Thread(target=work).start()
            finished.wait()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert finished.wait(120)
    assert torch.equal(results[0], gcnkern.chebyshev_filter(operator, x, coefficients))
