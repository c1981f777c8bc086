import threading


def acquire_twice():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


print("step 1", flush=True)
acquire_twice()
