"""The session state machine, without sockets."""

import pytest

from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Bind, Parse, ProtocolError, message
from weproxy.protocol.session import Filter, Listener, Session

OK, CHALLENGE, READY = message(b"R", bytes(4)), message(b"R", (5).to_bytes(4), b"salt"), message(b"Z", b"I")
PARSE, EXECUTE = bytes(Parse(b"", b"SELECT 1", [])), messages.execute(b"")
PARSED, ROW, COMPLETE = message(b"1"), messages.data_row(b"x" * 40), message(b"C", b"SELECT 1\0")
ERROR = messages.report(b"E", b"ERROR", b"XX000", b"no")


class Recorder(Listener):
    wants_rows = True

    def __init__(self):
        self.heard, self.endings = [], []

    def receive(self, tag, data):
        self.heard.append(data)
        return b""

    def finish(self, is_answered):
        self.endings.append(is_answered)


@pytest.fixture
def session():
    session = Session()
    session.server_sent(OK + READY)
    session.to_client.clear()
    return session


def pieces(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 46, 1000])
def test_only_our_replies_are_hidden_however_the_bytes_are_split(session, size):
    ours, notification = Recorder(), message(b"A", bytes(4), b"channel\0\0")
    for piece in pieces(PARSE + EXECUTE, size):
        session.client_sent(piece)
    session.send(EXECUTE, ours)
    session.client_sent(SYNC)
    for piece in pieces(PARSED + ROW * 3 + COMPLETE + ROW + notification + COMPLETE + READY, size):
        session.server_sent(piece)
    assert b"".join(session.to_server) == PARSE + EXECUTE * 2 + SYNC
    assert b"".join(session.to_client) == PARSED + ROW * 3 + COMPLETE + notification + READY
    assert (ours.heard, ours.endings) == ([ROW, COMPLETE], [True])


def test_a_row_is_passed_on_before_it_is_whole(session):
    session.client_sent(EXECUTE)
    session.server_sent(ROW[:20])
    assert session.to_client == [ROW[:20]]


def test_after_an_error_nothing_is_awaited_until_sync(session):
    queued, late, after_sync = Recorder(), Recorder(), Recorder()
    session.client_sent(PARSE)
    session.send(EXECUTE, queued)
    session.server_sent(ERROR)
    session.send(messages.query(b"SELECT 1"), late)
    session.client_sent(SYNC)
    session.send(PARSE, after_sync)
    session.server_sent(READY + PARSED)
    assert (queued.endings, late.endings, after_sync.endings) == ([False], [False], [True])
    assert b"".join(session.to_client) == ERROR + READY


@pytest.mark.parametrize("waits_for_the_server", [True, False])
def test_a_sync_during_copy_gets_no_reply(session, waits_for_the_server):
    copy_in, ours = message(b"G", bytes(3)), Recorder()
    session.client_sent(EXECUTE + SYNC)
    session.server_sent(copy_in * waits_for_the_server)
    session.client_sent(message(b"d", b"1\n") + message(b"c") + SYNC)
    session.send(PARSE, ours)
    session.server_sent(copy_in * (not waits_for_the_server) + COMPLETE + READY + PARSED)
    assert ours.heard == [PARSED]


def test_a_held_message_holds_those_behind_it(session):
    class HoldsParse(Filter):
        def takes(self, tag, data):
            if data == PARSE:
                session.hold()
            return session.is_held

    session.filter = HoldsParse()
    session.client_sent(EXECUTE + PARSE + SYNC[:2])
    session.client_sent(SYNC[2:])
    assert session.to_server == [EXECUTE]
    session.release()
    assert session.to_server == [EXECUTE, SYNC]


def test_a_held_message_hears_when_the_plain_request_before_it_is_answered(session):
    wakings = []
    session.filter.ignores = lambda data: True
    session.on_reply_while_held = lambda: wakings.append(session.awaits_ready)
    session.client_sent(messages.query(b"BEGIN"))
    session.hold()
    session.server_sent(COMPLETE + READY)
    assert wakings == [False]


def test_a_query_sent_during_login_waits_for_its_end():
    session, password, query = Session(), message(b"p", b"secret\0"), messages.query(b"SELECT 1")
    session.server_sent(CHALLENGE)
    session.client_sent(password + query)
    assert session.to_server == [password]
    session.server_sent(OK + READY)
    assert session.to_server == [password, query]


def test_impossible_lengths_and_cut_fields(session):
    with pytest.raises(ProtocolError):
        session.client_sent(b"Q\0\0\0\1")
    with pytest.raises(ProtocolError):
        Bind.read(message(b"B", b"portal\0statement"))


def test_bind_counts_are_unsigned():
    bind = Bind(b"p", b"s", [1], [None, b""] * 20_000, [])
    read = Bind.read(bytes(bind))
    assert read.values == bind.values
    assert all(parameter.is_binary for parameter in read.parameters([25] * 40_000))
