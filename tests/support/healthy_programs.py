"""Programs that are idle for `IDLE_SECONDS` and then exit with 0."""

from support.watch_programs import IDLE_SECONDS, Program


def build_shutdown_program(setup, wait):
    """A service that blocks in `wait` until its SIGTERM handler calls `stop`."""
    source = f"""{setup}
signal.signal(signal.SIGTERM, lambda *_: stop())
os.symlink(str(os.getpid()), 'pid')
{wait}
"""
    send = "wait_for('pid'); time.sleep(IDLE_SECONDS); os.kill(int(os.readlink('pid')), 15)"
    return Program("python", source, send)


HEALTHY = {
    "sleep": Program("sh", f"sleep {IDLE_SECONDS} | cat"),
    "compute": Program("python", "end = time.time() + IDLE_SECONDS\nwhile time.time() < end: pass"),
    "timed-lock": Program("python", "held.acquire(timeout=IDLE_SECONDS)"),
    "timer-thread": Program(
        "python", "threading.Timer(IDLE_SECONDS, held.release).start(); held.acquire()"
    ),
    "alarm-handler": Program(
        "python",
        """
signal.signal(signal.SIGALRM, lambda *_: held.release())
signal.setitimer(signal.ITIMER_REAL, IDLE_SECONDS)
held.acquire()
""",
    ),
    "gil-held-in-a-sleep": Program(
        "python",
        """
threading.Thread(target=lambda: [time.sleep(0.01) for _ in range(20)]).start()
ctypes.PyDLL(None).usleep(int(IDLE_SECONDS * 1e6))
""",
    ),
    "threads-share-the-gil": Program(
        "python",
        """
sys.setswitchinterval(1e-5)
end = time.time() + IDLE_SECONDS
def work():
    while time.time() < end: pass
for _ in range(3):
    threading.Thread(target=work).start()
""",
    ),
    "lock-ping-pong": Program(
        "python",
        """
there, back, end = queue.Queue(), queue.Queue(), time.time() + IDLE_SECONDS
threading.Thread(target=lambda: [back.put(1) for _ in iter(there.get, 0)], daemon=True).start()
while time.time() < end:
    there.put(1); back.get()
""",
    ),
    "detached-grandchild": Program(
        "python",
        """
read_end, write_end = os.pipe()
subprocess.run(['setsid', '-f', 'sh', '-c', f'sleep {IDLE_SECONDS}; echo'], stdout=write_end)
os.read(read_end, 1)
""",
    ),
    "slow-input": Program(
        "sh", ": > started; cat", external="wait_for('started'); time.sleep(IDLE_SECONDS)"
    ),
    "fifo": Program(
        "python",
        "os.mkfifo('fifo'); os.read(os.open('fifo', os.O_RDWR), 1)",
        external="wait_for('fifo'); time.sleep(IDLE_SECONDS); open('fifo', 'w').write('x')",
    ),
    "own-pipe-opened-from-outside": Program(
        "python",
        """
read_end, write_end = os.pipe()
os.symlink(f'/proc/{os.getpid()}/fd/{write_end}', 'link')
sys.stdin.readline()
os.read(read_end, 1)
""",
        external="wait_for('link'); f = open('link', 'w'); print(flush=True)\n"
        "time.sleep(IDLE_SECONDS); f.write('x'); f.close()",
    ),
    "socket": Program(
        "python",
        "s = socket.socket(socket.AF_UNIX); s.bind('s'); s.listen(); s.accept()",
        external="wait_for('s'); time.sleep(IDLE_SECONDS)\n"
        "socket.socket(socket.AF_UNIX).connect('s')",
    ),
    "file-lock": Program(
        "python",
        "import fcntl; input(); open('started', 'w'); fcntl.flock(open('lock'), fcntl.LOCK_EX)",
        external="import fcntl; f = open('lock', 'w'); fcntl.flock(f, fcntl.LOCK_EX)\n"
        "print(flush=True); wait_for('started'); time.sleep(IDLE_SECONDS)",
    ),
    "named-semaphore": Program(
        "python",
        """
libc, name = ctypes.CDLL(None), f'/stallscope-test-{os.getpid()}'
libc.sem_open.restype = ctypes.c_void_p
semaphore = ctypes.c_void_p(libc.sem_open(name.encode(), os.O_CREAT, 0o600, 0))
os.symlink(name, 'name')
libc.sem_wait(semaphore)
""",
        external="""
wait_for('name'); time.sleep(IDLE_SECONDS)
libc, name = ctypes.CDLL(None), os.readlink('name').encode()
libc.sem_open.restype = ctypes.c_void_p
libc.sem_post(ctypes.c_void_p(libc.sem_open(name, 0)))
libc.sem_unlink(name)
""",
    ),
    "fork-server-child-that-listens": Program(
        "python",
        """
serve = '''
import os, re, select, socket
number = int(re.search(r'main[(]([0-9]+)', open('/proc/self/cmdline').read())[1])
listener = socket.socket(socket.AF_UNIX); listener.bind('listener'); listener.listen()
os.dup2(listener.fileno(), number)
waiting = select.epoll(); waiting.register(number, select.EPOLLIN)
waiting.register(os.pipe()[0], select.EPOLLIN); waiting.poll()
'''
child = mp.get_context('forkserver').Process(target=exec, args=(serve,))
child.start()
child.join()
sys.exit(child.exitcode)
""",
        external="wait_for('listener'); time.sleep(IDLE_SECONDS)\n"
        "socket.socket(socket.AF_UNIX).connect('listener')",
    ),
    "user-signal": Program(
        "python",
        """
signal.signal(signal.SIGUSR1, lambda *_: held.release())
os.symlink(str(os.getpid()), 'pid')
held.acquire()
""",
        external="wait_for('pid'); time.sleep(IDLE_SECONDS)\n"
        "os.kill(int(os.readlink('pid')), signal.SIGUSR1)",
    ),
    "queue-until-sigterm": build_shutdown_program(
        "jobs = queue.Queue(); stop = lambda: jobs.put(None)", "jobs.get()"
    ),
    "self-pipe-until-sigterm": build_shutdown_program(
        "ends = os.pipe(); stop = lambda: os.write(ends[1], b'x')", "os.read(ends[0], 1)"
    ),
    "workers-until-sigterm": build_shutdown_program(
        """
context = mp.get_context('fork')
semaphore = context.Semaphore(0)
child = context.Process(target=semaphore.acquire)
child.start()
stop = semaphore.release
""",
        "child.join()",
    ),
    "c-posix-timer": Program(
        "c",
        """
sem_t done;
void wake(int number) { sem_post(&done); }
int main(void) {
    timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    signal(SIGTERM, wake);
    sem_init(&done, 0, 0);
    timer_create(CLOCK_MONOTONIC, &event, &timer);
    timer_settime(timer, 0, &(struct itimerspec){.it_value = IDLE_SECONDS}, 0);
    while (sem_wait(&done));
}
""",
    ),
    "c-timerfd": Program(
        "c",
        """
int main(void) {
    int timer = timerfd_create(CLOCK_MONOTONIC, 0); long ticks;
    timerfd_settime(timer, 0, &(struct itimerspec){.it_value = IDLE_SECONDS}, 0);
    return read(timer, &ticks, 8) != 8;
}
""",
    ),
}
