//! Counts tracepoints.
