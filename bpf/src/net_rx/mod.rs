//! Times the wait for NET_RX and the work in it.
