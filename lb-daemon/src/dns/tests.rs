//! The server on loopback, against upstreams of its own.
