import threading


def test_passes():
    assert sum(range(4)) == 6


def test_fails():
    assert sum(range(4)) == 7


def test_deadlocks():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()
