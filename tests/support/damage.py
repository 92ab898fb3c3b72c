"""A client's side of a conversation, and seeded damage to it."""

from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Bind, Parse


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data))
        data[at : at + chance.choice([0, 1, 1, 1, 4])] = chance.choice(
            [b"\0", b"\xff", chance.randbytes(1), chance.randbytes(4)]
        )
    return bytes(data)


CONVERSATION = b"".join(
    [
        bytes(Parse(b"s", b"SELECT word FROM knn($1, $2)", [25, 23])),
        bytes(Bind(b"p", b"s", [0, 1], [b"dog", (2).to_bytes(4)], [1])),
        messages.describe(b"P", b"p"),
        messages.execute(b"p"),
        messages.close(b"S", b"s"),
        SYNC,
        messages.query(b"SELECT analogy('a', 'b', 'c'); SHOW weproxy.stats"),
    ]
)
