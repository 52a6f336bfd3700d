"""Orders of events that the simulator meets about once in 100,000 seeds."""

import feedline as fl
from feedline.consumer.window import Window
from feedline.producer.host import Host
from feedline.producer.pipe import Done
from feedline.protocol import messages as m
from feedline.protocol.cut import Cut
from feedline.protocol.order import NO_PARAMS, Cursor, Extent, LaneId

LANE = LaneId(0, 0, 0)


def test_new_params_do_not_clear_an_error_and_skip_its_rows():
    window = Window(m.ReaderHello(1, "reader", "rows"))
    window.handle(m.ReaderWelcome(fl.indexed(range(4)).info("rows")))
    window.seek(Cursor(), Cut(4), NO_PARAMS)
    window.handle(m.Offer(m.Chunk(LANE, Extent(0, 4), m.Place(1, 0, 64, 1))))
    window.pieces()  # All of epoch 0 is planned, and none of it fetched.
    window.handle(m.Refused("mismatch", "made again differently"))

    window.change_params(0, '{"size":1}')

    assert isinstance(window.error, fl.Mismatch)


def test_closing_a_generator_behind_its_lease_does_not_lose_track_of_another():
    hello = m.ProducerHello(1, "host", 1, 2**20, [fl.sharded(range, [100]).info("rows")])
    host = Host(hello, lambda offset, stamp: None, lambda welcome: ("", 1))
    host.worker_ready(0)

    def lease(start):
        host.handle(m.Lease(start + 1, "rows", LANE, NO_PARAMS, start, 5, 1024, 1024))
        host.plan()

    for start in (20, 0):
        lease(start)
        host.done(0, Done(Extent(start, start + 5), 64, "", 0.0))
    lease(25)
    host._close("rows", LANE, 25)
    host.done(0, Done(Extent(25, 30), 64, "", 0.0))

    assert sorted(host.generators["rows", LANE]) == [5, 30]
