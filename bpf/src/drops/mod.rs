//! Counts dropped packets.
