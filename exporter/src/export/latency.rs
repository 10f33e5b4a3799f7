//! A latency histogram for people.
