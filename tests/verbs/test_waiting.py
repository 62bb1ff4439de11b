"""Waits that meet other threads, closes and signals."""

import os
import signal
import sys
import threading
import time

import pytest

import rdmapy
from rdmapy import ClosedError, CompletionError, QPState
from tests.support.processes import wait_until
from tests.support.verbs import SOON, Rig, Task, forked, gather, wait_for_sleepers

pytestmark = [pytest.mark.concurrency, pytest.mark.usefixtures("no_periodic_wakeups")]


def signal_when_asleep(cq, number):
    def send():
        wait_for_sleepers(cq)
        time.sleep(0.1)
        os.kill(os.getpid(), number)

    # The signal has to reach the main thread, as it does in a program with no other.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    task = Task(send)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous)
    return task


@pytest.mark.needs("manual_connection")  # or the peer's close could be the first to end them
@pytest.mark.parametrize("closing", ["b", "cq", "pd", "device"])
def test_a_close_ends_the_waits_of_other_threads(rig, closing):
    waiters = [Task(rig.b.post_recv(rig.buffer(8)).wait) for _ in range(2)]
    wait_for_sleepers(rig.cq, 2)
    getattr(rig, closing).close()
    for waiter in waiters:
        with pytest.raises(ClosedError):
            waiter.result()


def test_closing_an_empty_completion_queue_ends_a_wait_on_it(rig):
    waiter = Task(rig.cq.wait)
    wait_for_sleepers(rig.cq)
    rig.cq.close()
    with pytest.raises(ClosedError, match="completion queue"):
        waiter.result()


def test_work_for_a_failed_queue_pair_wakes_a_waiting_thread(rig):
    rig.a.modify(state=QPState.ERROR)
    waiter = Task(rig.cq.wait, timeout=60)
    wait_for_sleepers(rig.cq)
    time.sleep(0.1)
    work = rig.a.post_send([])
    assert waiter.result() == [work]


@forked
def test_a_close_may_land_anywhere_in_another_thread_s_calls(rig):
    sys.setswitchinterval(1e-4)

    def until_closed(step, running):
        with pytest.raises((ClosedError, CompletionError)):  # noqa: PT012
            while True:
                step()
                running.set()

    def race(victim):
        own = Rig(rdmapy.open_device(rig.device.name))
        a, region = own.a, own.buffer(4096)
        local, remote = region[:2048], region[2048:].remote
        batch = a.prepare([rdmapy.Write(local, remote)] * 4)
        steps = (
            lambda: a.post_write(local, remote).wait(timeout=SOON),
            lambda: batch.post().wait(timeout=SOON),
            lambda: (own.cq.poll(), a.query(), local.view),
        )
        running = [threading.Event() for _ in steps]
        tasks = [Task(until_closed, *each) for each in zip(steps, running, strict=True)]
        assert all(event.wait(SOON) for event in running)
        (a, region, own.cq, own.pd, own.device)[victim].close()
        for task in tasks:
            task.result()
        own.device.close()

    for round in range(30):
        race(round % 5)


@pytest.mark.needs("receiver_not_ready")
@forked
def test_threads_that_share_a_completion_queue_each_get_their_own_work(rig):
    sys.setswitchinterval(1e-4)

    def serve(qp, buffer):
        for _ in range(40):
            qp.post_recv(buffer).wait(timeout=60)
            qp.post_send(buffer).wait(timeout=60)

    def ask(qp, question, answer):
        for number in range(40):
            question.view[1] = number
            reply = qp.post_recv(answer)
            qp.post_send(question).wait(timeout=60)
            assert reply.wait(timeout=60).data == question.view

    tasks = []
    for number in range(3):
        a, b = rig.pair()
        tasks += Task(serve, b, rig.buffer(2)), Task(ask, a, rig.buffer([number, 0]), rig.buffer(2))
    for task in tasks:
        task.result()
    assert rig.cq.poll() == []


def test_threads_that_wait_on_one_queue_see_each_piece_of_work_once(rig):
    buffer, seen = rig.buffer(8), []

    def consume():
        with pytest.raises(ClosedError):  # noqa: PT012
            while True:
                seen.extend(work.context for work in rig.cq.wait())

    consumers = [Task(consume) for _ in range(3)]
    wait_for_sleepers(rig.cq, 3)
    for number in range(60):
        rig.a.post_write(buffer[:4], buffer[4:].remote, context=number)
        time.sleep(0.001 * (number % 3))
    wait_until(lambda: len(seen) >= 60)
    rig.cq.close()
    for consumer in consumers:
        consumer.result()
    assert sorted(seen) == list(range(60))


@forked
def test_ctrl_c_ends_a_wait_and_loses_no_work(rig):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    waited, polled = rig.b.post_recv(rig.buffer(4)), rig.b.post_recv(rig.buffer(4))
    for wait in (waited.wait, polled.wait, rig.cq.wait):
        sender = signal_when_asleep(rig.cq, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            wait()
        sender.result()

    for _ in range(2):
        rig.a.post_send(rig.buffer(b"late")).wait(timeout=SOON)
    assert waited.wait(timeout=SOON).data == b"late"
    assert gather(rig.cq, 1) == [polled]


@forked
def test_ctrl_c_at_any_point_leaves_the_queue_pair_usable_and_the_memory_free(rig):
    memory, armed, interrupts = bytearray(8), [], 0
    a, source, target = rig.a, rig.pd.register(memory), rig.buffer(8).remote
    batch = a.prepare([rdmapy.Write(source, target)] * 2)

    def interrupt(*_):
        if armed:
            armed.clear()
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    while interrupts < 200:
        try:
            armed.append(True)
            signal.setitimer(signal.ITIMER_REAL, 1e-5 * (1 + interrupts))
            while True:
                a.post_write(source, target).wait(timeout=SOON)
                batch.post().wait(timeout=SOON)
        except KeyboardInterrupt:
            interrupts += 1
        a.post_write(source, target).wait(timeout=SOON)
        assert not any(work.status for work in rig.cq.poll())

    source.close()
    memory.clear()
    assert rig.cq._handle.users == 0, "the queue could never be destroyed"


@forked
def test_other_signals_neither_end_a_wait_nor_stretch_it(rig):
    work, ticks = rig.b.post_recv([]), []
    signal.signal(signal.SIGALRM, lambda *_: ticks.append(None))
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    start = time.monotonic()
    with pytest.raises(rdmapy.TimedOut):
        work.wait(timeout=0.4)
    signal.setitimer(signal.ITIMER_REAL, 0)
    assert 0.4 <= time.monotonic() - start < SOON
    assert ticks


@forked
def test_a_signal_handler_may_post_wait_and_close_during_a_wait(rig):
    first, second = rig.b.post_recv(rig.buffer(2)), rig.b.post_recv([])
    signal.signal(signal.SIGUSR1, lambda *_: rig.a.post_send(rig.buffer(b"hi")).wait(timeout=SOON))
    signal_when_asleep(rig.cq, signal.SIGUSR1)
    assert first.wait().data == b"hi"

    signal.signal(signal.SIGUSR1, lambda *_: rig.device.close())
    signal_when_asleep(rig.cq, signal.SIGUSR1)
    with pytest.raises(ClosedError):
        second.wait()


def test_an_idle_wait_sleeps(rig):
    rig.a.post_write([], rig.buffer(1).remote).wait(timeout=SOON)
    work, start = rig.b.post_recv([]), time.thread_time()
    with pytest.raises(rdmapy.TimedOut):
        work.wait(timeout=0.5)
    assert time.thread_time() - start < 0.1
