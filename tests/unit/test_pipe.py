import socket

from feedline.producer.pipe import Grant, Pipe


def test_posting_to_a_busy_worker_never_blocks_and_loses_nothing():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        supervisor, worker = Pipe(ours, Grant), Pipe(theirs, Grant)
        orders = [Grant(number, 1) for number in range(5000)]
        for order in orders:
            supervisor.post(order)
        assert supervisor.unsent
        while len(worker.messages) < len(orders):
            assert worker.read()
            supervisor.flush()
    assert list(worker.messages) == orders
