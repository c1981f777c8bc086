"""Programs that deadlock."""

import sys

from support.watch_programs import Program


def build_join_program(start_method, shared, in_child, first=""):
    """Joins a child that runs `in_child` on the object that they share."""
    source = f"""
context = mp.get_context({start_method!r})
shared = context.{shared}
{first}
child = context.Process(target=exec, args=({in_child!r}, dict(shared=shared)))
child.start()
child.join()
"""
    return Program("python", source)


_ACQUIRE, _OVERFILL = "shared.acquire()", "shared.put(bytes(2**20))"
STUCK = {
    "lock-twice": Program("python", "held.acquire()"),
    "lock-order": Program(
        "python",
        """
a, b, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
def take(first, second):
    with first:
        both.wait()
        second.acquire()
threading.Thread(target=take, args=(a, b)).start()
take(b, a)
""",
    ),
    "empty-queue": Program("python", "queue.Queue().get()"),
    "mutex-cycle-with-term-handler": Program(
        "python",
        """
signal.signal(signal.SIGTERM, print)
threading.Thread(target=queue.Queue().get, daemon=True).start()
libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
libc.pthread_mutex_lock(mutex)
""",
    ),
    "pipe-cycle-with-term-handler": Program(
        "python",
        """
signal.signal(signal.SIGTERM, print)
subprocess.Popen(['head', '-c', '1000000', '/dev/zero'], stdout=subprocess.PIPE).wait()
""",
    ),
    "pool-waits-for-itself": Program(
        "python",
        """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(lambda: pool.submit(int).result()).result()
""",
    ),
    "native-lock-with-gil": Program(
        "python",
        """
def tick():
    while True:
        time.sleep(0.01)
for _ in range(3):
    threading.Thread(target=tick, daemon=True).start()
libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
libc.pthread_mutex_lock(mutex)
libc.pthread_mutex_lock(mutex)
""",
    ),
    "full-pipe": Program(
        "python",
        "subprocess.Popen(['head', '-c', '1000000', '/dev/zero'], stdout=subprocess.PIPE).wait()",
    ),
    "input-never-closed": Program(
        "python", "cat = subprocess.Popen(['cat'], stdin=-1, stdout=-1); cat.stdout.read()"
    ),
    "captured-child": Program(
        "python",
        """
stuck = 'import threading; threading.Event().wait()'
subprocess.run([sys.executable, '-c', stuck], capture_output=True)
""",
    ),
    "lock-held-over-fork": Program(
        "python", "child = mp.get_context('fork').Process(target=held.acquire); child.start()"
    ),
    "process-shared-lock": build_join_program("fork", "Lock()", _ACQUIRE, first=_ACQUIRE),
    "join-before-drain": build_join_program("fork", "Queue()", _OVERFILL),
    "fork-server-lock": build_join_program("forkserver", "Lock()", _ACQUIRE, first=_ACQUIRE),
    "fork-server-queue": build_join_program("forkserver", "Queue()", _OVERFILL),
    "select-on-own-pipe": Program("python", "select.select([os.pipe()[0]], [], [])"),
    "epoll-on-own-pipe": Program(
        "python", "poller = select.epoll(); poller.register(os.pipe()[0]); poller.poll()"
    ),
    "c-mutex-and-join": Program(
        "c",
        """
pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
void *work(void *unused) { pthread_mutex_lock(&lock); return 0; }
int main(void) {
    pthread_t thread;
    pthread_mutex_lock(&lock);
    pthread_create(&thread, 0, work, 0);
    pthread_join(thread, 0);
}
""",
    ),
    "c-write-end-left-open": Program(
        "c",
        """
int main(void) {
    int ends[2]; char byte;
    if (pipe(ends) || !fork()) return read(ends[0], &byte, 1);
    close(ends[1]);
    wait(0);
}
""",
    ),
    "shell-pipeline": Program(
        "sh", f"{sys.executable} -c 'import queue; queue.Queue().get()' | cat | cat & wait"
    ),
}
