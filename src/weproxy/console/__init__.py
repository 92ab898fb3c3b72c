"""The web console. It is an ordinary client of the proxy, with the rights of the role that signed in."""
