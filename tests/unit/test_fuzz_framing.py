"""Seeded fuzzing of the wire: any split of the bytes gives the same result."""

import random
from itertools import pairwise

import pytest

from tests.support.damage import CONVERSATION, damaged
from weproxy.protocol import messages
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import ProtocolError, message
from weproxy.protocol.session import Filter, Listener, Session

READY = message(b"Z", b"I")
REPLIES = {
    b"P": b"1", b"B": b"2", b"C": b"3", b"D": b"tT", b"E": b"DNDDAC", b"S": b"Z", b"H": b"", b"d": b"",
    b"Q": b"TDDCHddcCZ", b"F": b"VZ",
}  # fmt: skip


def pieces(chance, data):
    cuts = {chance.randrange(len(data) + 1) for _ in range(chance.choice([1, 10, 300]))}
    cuts |= {cut + 1 for cut in cuts if chance.random() < 0.5}
    return [data[start:stop] for start, stop in pairwise([0, *sorted(cuts), len(data)])]


def some_message(chance, tag):
    size = chance.choice([0, 1, 7, 7, 40, 40, 300, 5000, HEAD + chance.randrange(-8, 3), 3 * HEAD])
    return READY if tag == b"Z" else message(tag, chance.randbytes(size))


class Hiding(Listener):
    wants_rows = True

    def receive(self, tag, data):
        return data if tag == ord("A") else b""


class DoublesExecute(Filter):
    """Holds each Execute, and sends a hidden one before it."""

    def __init__(self, session):
        self.session = session

    def ignores(self, data):
        return b"E" not in data

    def needs_whole(self, tag, head):
        return tag == ord("E")

    def takes(self, tag, data):
        if tag == ord("E"):
            self.session.hold()
            self.session.send(messages.execute(b"hidden"), Hiding())
            self.session.send(data)
        return self.session.is_held


def logged_in():
    session = Session()
    session.server_sent(READY)
    session.to_client.clear()
    session.filter = DoublesExecute(session)
    return session


def feed_client(session, chance, data):
    for piece in pieces(chance, data):
        session.client_sent(piece)
        while session.is_held and chance.random() < 0.5:
            session.release()
    while session.is_held:
        session.release()


@pytest.mark.parametrize("seed", range(150))
def test_any_split_of_a_conversation_gives_the_same_bytes(seed):
    chance = random.Random(seed)
    sent = to_server = replies = to_client = b""
    for tag in [*chance.choices(list(REPLIES), k=12), b"S"]:
        if tag == b"E":
            to_server += messages.execute(b"hidden")
            replies += some_message(chance, b"D") + some_message(chance, b"C")
        data = some_message(chance, tag)
        reply = b"".join(some_message(chance, bytes([kind])) for kind in REPLIES[tag])
        sent, to_server, replies, to_client = sent + data, to_server + data, replies + reply, to_client + reply
    session = logged_in()
    feed_client(session, chance, sent)
    for piece in pieces(chance, replies):
        session.server_sent(piece)
    assert b"".join(session.to_server) == to_server
    assert b"".join(session.to_client) == to_client
    assert session.is_idle


@pytest.mark.parametrize("seed", range(50))
def test_a_request_that_comes_whole_is_followed_like_one_that_does_not(seed):
    chance, whole, split = random.Random(seed), logged_in(), logged_in()
    for _ in range(20):
        tags = chance.choice([[b"Q"], [b"Q", b"Q"], [*chance.choices([b"P", b"B", b"D", b"C", b"H", b"S"], k=3), b"S"]])
        request = b"".join(message(tag, b"x" * (tag not in b"SH")) for tag in tags)
        status = chance.choice([b"I", b"T"])
        kinds = b"".join(REPLIES[tag].replace(b"Hddc", b"") for tag in tags)
        reply = b"".join(message(bytes([kind]), status) for kind in kinds)
        for session, cut in ((whole, lambda data: [data]), (split, lambda data: [data[:1], *pieces(chance, data[1:])])):
            list(map(session.client_sent, cut(request)))
            list(map(session.server_sent, cut(reply)))
            assert (b"".join(session.to_server), b"".join(session.to_client)) == (request, reply)
            assert (session.status, session.is_awaiting, session.is_in_pipeline) == (status, False, False)
            del session.to_server[:], session.to_client[:]


@pytest.mark.parametrize("seed", range(150))
def test_damaged_bytes_have_the_same_effect_however_they_are_split(seed):
    chance = random.Random(seed)
    data = damaged(chance, CONVERSATION)

    def effect():
        session, complaint = logged_in(), None
        try:
            feed_client(session, chance, data)
        except ProtocolError as error:
            complaint = str(error)
        return b"".join(session.to_server), complaint

    assert effect() == effect() == effect()
