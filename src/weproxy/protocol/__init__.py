"""The Postgres protocol: messages, framing and a session's state. It knows no SQL and no sockets."""
