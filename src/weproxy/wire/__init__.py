"""The Postgres protocol. `messages`, `framing` and `session` know no sockets; `server` connects them to some."""
