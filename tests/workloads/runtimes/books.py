"""Usage: books.py SCENE SECONDS. The scenes are those of tests/tests/host_runtimes."""

import os
import sys
import time


class Books:
    def tally(self, count):
        total = 0
        for entry in range(count):  # in tally
            total += entry * entry  # in tally
        return total

    def audit(self, count):
        total = 0
        for entry in range(count):
            total += entry * entry
        return total

    def post(self):
        self.tally(30000)  # calls tally
        self.audit(10000)

    def rest(self):
        time.sleep(0.02 if SCENE == "naps" else SECONDS)


def is_open():
    return time.process_time() < END


def serve():
    while is_open():
        Books().post()  # calls post


def rank(_left, _right):
    return Books().tally(20000) & 1


def callback():
    import ctypes

    compare = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(rank)
    while is_open():
        ctypes.CDLL(None).qsort((ctypes.c_int * 8)(), 8, 4, compare)


def pages():
    while is_open():
        yield Books().tally(20000)


async def fetch():
    for _ in pages():
        pass


def coroutines():
    try:
        fetch().send(None)
    except StopIteration:
        pass


def threads():
    import threading

    workers = [threading.Thread(target=serve) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def forks():
    for _ in range(2):
        if os.fork() == 0:
            serve()
            os._exit(0)
    os.wait()
    os.wait()


def even(job):
    job()


def odd(job):
    job()


def churn():
    number = 0
    while is_open():
        number += 1
        lane = bin(number).count("1") % 2
        name, scope = ["job_of_even", "job_of_odd_"][lane], {}
        exec(f"def {name}():\n for _ in range(3000000): pass", scope)
        [even, odd][lane](scope.pop(name))


def modules():
    for letter in "abcdef":
        exec(compile("for _ in range(5000000): pass", f"/shop/chapter_{letter}.py", "exec"), {})


def greenlets():
    from greenlet import greenlet

    def take_turns():
        while is_open():
            Books().post()
            greenlet.getcurrent().parent.switch()

    def resume(depth):
        return list(map(resume, [depth - 1])) if depth else worker.switch()

    worker = greenlet(take_turns)
    resume(3)
    while not worker.dead:
        resume(0)


def waits():
    for _ in range(int(SECONDS / 0.02) if SCENE == "naps" else 1):
        Books().rest()


SCENE, SECONDS = sys.argv[1], float(sys.argv[2])
print("ready", flush=True)
sys.stdin.readline()
END = time.process_time() + SECONDS
{"chain": serve, "naps": waits, "sleep": waits}.get(SCENE, globals().get(SCENE))()
print("done", flush=True)
sys.stdin.readline()
