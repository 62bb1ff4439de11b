"""Random sequences of creating, posting, closing and dropping, on the real device."""

import contextlib
import gc
import warnings
from random import Random

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import rdmapy
from rdmapy import ClosedError, CompletionStatus, QPState, QPType, QueueFull, SendFlags
from tests.support.resources import no_leaks
from tests.support.verbs import EVERYTHING, connect, in_child

SIZE = 64
# One number makes all the choices of a step, because each draw is slow in the lab.
choices = st.integers(0, 1 << 32).map(Random)


class Verbs(RuleBasedStateMachine):
    """Whatever happens, memory stays in place under work, and all is let go in the end."""

    def __init__(self, name, statuses):
        super().__init__()
        self.device, self.statuses = rdmapy.open_device(name), statuses
        self.pd = self.device.create_pd()
        self.cqs, self.qps, self.buffers = [], [], []
        self.memories = []
        self.posted = []  # work, and the memory under it
        self.reported = set()

    def some_cq(self, random):
        self.cqs = [cq for cq in self.cqs if not cq.closed]
        if not self.cqs or random.random() < 0.3:
            self.cqs.append(self.device.create_cq(random.choice([2, 8, 64])))
        return random.choice(self.cqs)

    def some_qp(self, random):
        if all(qp.closed for qp in self.qps):
            self.create_pair(random)
        return random.choice(self.qps[-4:])

    def some_buffer(self, random):
        if all(buffer.closed for buffer, _ in self.buffers):
            self.register(random)
        return random.choice(self.buffers[-3:])

    def renew_domain(self):
        if self.pd.closed:
            self.pd = self.device.create_pd()

    @rule(random=choices)
    def create_pair(self, random):
        self.renew_domain()
        options = {"recv_cq": self.some_cq(random), "max_send_wr": 4, "max_recv_wr": 4}
        cq = self.some_cq(random)
        self.qps += connect(*(self.pd.create_qp(QPType.RC, cq, **options) for _ in range(2)))

    @rule(random=choices)
    def register(self, random):
        self.renew_domain()
        self.memories.append(memory := bytearray(random.randbytes(SIZE)))
        self.buffers.append((self.pd.register(memory, EVERYTHING), memory))

    @rule(random=choices)
    def post(self, random):
        for _ in range(6):
            qp, (buffer, memory) = self.some_qp(random), self.some_buffer(random)
            target = self.some_buffer(random)[0]
            try:
                self.posted.append((self.post_one(random, qp, buffer, target), memory))
            except ClosedError:
                assert qp.closed or buffer.closed or target.closed
            except QueueFull:
                pass

    def post_one(self, random, qp, buffer, target):
        flags = random.choice([SendFlags.NONE, SendFlags.UNSIGNALED, SendFlags.FENCE])
        match random.randrange(6):
            case 0:
                return qp.post_recv(buffer)
            case 1:
                return qp.post_send([buffer[:8], buffer[8:]], flags=flags)
            case 2:
                return qp.post_write(buffer, target.remote, flags=flags)
            case 3:
                return qp.post_read(buffer, target.remote, flags=flags)
            case 4:
                return qp.post_fetch_add(buffer[:8], target.remote, 1)
        return qp.prepare([rdmapy.Write(buffer, target.remote)] * 2).post()

    @rule()
    def poll(self):
        for cq in self.cqs:
            for work in [] if cq.closed else cq.poll():
                assert work.done
                assert work not in self.reported
                self.reported.add(work)

    @rule(random=choices)
    def stop(self, random):
        with contextlib.suppress(ClosedError):
            self.some_qp(random).modify(state=QPState.ERROR)

    @rule(random=choices)
    def close(self, random):
        everything = [self.pd, *self.cqs, *self.qps, *(buffer for buffer, _ in self.buffers)]
        random.choice(everything).close()

    @rule(random=choices)
    def drop(self, random):
        if kept := random.choice([self.cqs, self.qps, self.buffers, self.posted]):
            kept.pop(random.randrange(len(kept)))
        gc.collect(0)

    @invariant()
    def memory_under_work_cannot_move(self):
        for work, memory in self.posted:
            if work.status is None:
                with contextlib.suppress(BufferError):
                    memory.clear()
                assert len(memory) == SIZE

    def teardown(self):
        self.device.close()
        for work, _ in self.posted:
            assert work.done
            self.statuses.add(work.status)
        for memory in self.memories:
            memory.clear()


@pytest.mark.needs("atomics")
def test_no_sequence_of_calls_crashes_leaks_or_frees_memory_early(rdma_device):
    def explore(name):
        warnings.simplefilter("ignore", ResourceWarning)
        statuses = set()
        effort = settings(
            max_examples=max(25, settings.default.max_examples),
            stateful_step_count=30,
            phases=[Phase.generate],  # the device's timing makes a failure hard to shrink
        )
        with no_leaks():
            run_state_machine_as_test(lambda: Verbs(name, statuses), settings=effort)
        assert statuses >= {CompletionStatus.SUCCESS, CompletionStatus.FLUSHED}

    in_child(explore, rdma_device.name, timeout=80)
